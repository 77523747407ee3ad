"""The commands `bps` and `bpslaunch`. Installed as byteps_like._launcher."""
