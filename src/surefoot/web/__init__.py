"""Surefoot on a FastAPI app: installing it, and the stages that each request passes."""
