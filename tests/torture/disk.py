"""A disk that can really fill up."""

import os
import resource
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path


class Disk:
    """A small tmpfs where mounting is allowed; elsewhere, a limit on the size of files."""

    _may_mount = os.geteuid() == 0

    def __enter__(self):
        self._directory = tempfile.TemporaryDirectory(prefix="surefoot-disk-")
        self.database = Path(self._directory.name, "bank.db")
        mount = ["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", self._directory.name]
        self.is_tmpfs = (
            self._may_mount and not subprocess.run(mount, capture_output=True).returncode
        )
        return self

    def __exit__(self, *exc_info):
        if self.is_tmpfs:
            subprocess.run(["umount", self._directory.name], check=True)
        self._directory.cleanup()

    def full(self, processes):
        return self._filled() if self.is_tmpfs else _limited(processes)

    @contextmanager
    def _filled(self):
        # SQLite reuses its log, so it could otherwise go on for a while with no new space.
        with closing(sqlite3.connect(self.database, timeout=1)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        with tempfile.TemporaryFile(dir=self._directory.name) as filler:
            size, step = 0, 2**26
            while step >= 4096:
                try:
                    os.posix_fallocate(filler.fileno(), size, step)
                    size += step
                except OSError:
                    step //= 4
            yield


@contextmanager
def _limited(processes):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        for process in processes:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4096, usual[1]))
        yield
    finally:
        for process in processes:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, usual)
