"""The release whose API this is: libraries parse it to choose their calls. See also lazuli.__version__."""

__version__ = "2.9.0"
