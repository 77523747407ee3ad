"""A folder for PYTHONPATH, through which `import mxnet` brings the stores of this package."""
