"""The command line. Commands import the API only when they run, so `--help` is quick."""
