"""An ordinary FastAPI app, written with no thought of Surefoot."""
