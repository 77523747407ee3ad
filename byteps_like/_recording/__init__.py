"""Loads the samples and recordings that the core writes, and turns them into traces.

ps_core/telemetry/README.md explains the terms. The core decodes the bytes, so nothing in this
package knows the file format.
"""
