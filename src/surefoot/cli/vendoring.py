"""Building a wheel of the running Surefoot, for `surefoot new` to put in a project.

Surefoot is not on PyPI, where anybody could register its name, so a new project carries its own
copy. This works whether Surefoot was installed from a wheel, a git URL or a checkout.
"""

import hashlib
import io
import zipfile
from base64 import urlsafe_b64encode
from importlib.metadata import distribution
from pathlib import Path

PACKAGE = Path(__file__).parent.parent
_METADATA = ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE")


def files_under(directory: Path) -> dict[str, bytes]:
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in sorted(directory.rglob("*"))
        if path.is_file() and path.suffix != ".pyc" and not path.name.startswith(".")
    }


def build_wheel() -> tuple[str, bytes]:
    """Return the wheel's file name and its content."""
    installed = distribution("surefoot")
    stem = f"surefoot-{installed.version}"
    files = {f"surefoot/{name}": content for name, content in files_under(PACKAGE).items()}
    for name in _METADATA:
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_digest(content)},{len(content)}" for name, content in files.items()]
    files[record] = "\n".join([*lines, f"{record},,\n"]).encode()
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", wheel.getvalue()


def _digest(content: bytes) -> str:
    return urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
