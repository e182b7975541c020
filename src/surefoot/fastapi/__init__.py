"""Everything that knows FastAPI or Starlette."""
