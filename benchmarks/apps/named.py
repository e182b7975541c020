"""The protected shop as a module attribute, which is how the command line names an app."""

from benchmarks.apps.protected import create_app

app = create_app()
