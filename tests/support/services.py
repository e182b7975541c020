"""Throwaway back ends on loopback ports. Benchmarks use them too, so pytest is not imported."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote, urlsplit

import psycopg

T = TypeVar("T")

HOST = "127.0.0.1"
# These ports are below the ephemeral range, so that no outgoing connection takes one during a
# restart. They are given out in turn, because a port looks free until its service has started.
_PORTS = cycle(secrets.SystemRandom().sample(range(15_000, 32_000), 17_000))


class MissingService(Exception):
    """A program that a service needs is not installed. The message says how to get it."""


def free_port() -> int:
    while True:
        port = next(_PORTS)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            return port


def accepts_connections(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0


def wait_until(condition: Callable[[], T], timeout: float, failure: str) -> T:
    """Give the first value that is true."""
    deadline = time.monotonic() + timeout
    while not (seen := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{failure} after {timeout:g} s")
        time.sleep(0.01)
    return seen


def find_program(name: str, package: str, also_in: Sequence[Path] = ()) -> Path:
    search_path = os.pathsep.join([*map(str, also_in), os.environ.get("PATH", os.defpath)])
    if found := shutil.which(name, path=search_path):
        return Path(found)
    raise MissingService(f"{name} is not installed (Debian package: {package})")


class Service:
    """A child process in a group of its own, with a port, a scratch directory and a log."""

    start_timeout: float = 60
    stop_signal = signal.SIGTERM
    refuses_root = False

    def __init__(self, port: int | None = None) -> None:
        self.port = port or free_port()
        self._process: subprocess.Popen[bytes] | None = None
        self._directory: Path | None = None
        self._final_log = ""
        self._earlier_log_length = 0

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def directory(self) -> Path:
        if self._directory is None:
            self._directory = Path(tempfile.mkdtemp(prefix="surefoot-"))
            if account := self._account():
                os.chown(self._directory, account["user"], account["group"])
        return self._directory

    @property
    def pid(self) -> int:
        assert self._process, "not started"
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def exit_code(self) -> int | None:
        return self._process.poll() if self._process else None

    @property
    def log(self) -> str:
        """Everything written to stdout and stderr so far, across restarts."""
        if self._directory is None:
            return self._final_log
        with suppress(FileNotFoundError):
            return (self._directory / "log").read_text(errors="replace")
        return ""

    def start(self) -> None:
        """Start the process and wait until it serves. If it exits instead, raise with its log."""
        if self.running:
            return
        command = [str(part) for part in self._command()]
        with (self.directory / "log").open("ab") as log:
            self._earlier_log_length = len(self.log)
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=self._working_directory(),
                env=self._environment(),
                start_new_session=True,
                **self._account(),
            )
        try:
            wait_until(lambda: not self.running or self._ready(), self.start_timeout, "not ready")
            if self.running:
                return
            problem = f"exited with status {self.exit_code}"
        except TimeoutError as timeout:
            problem = str(timeout)
        self.kill()
        raise RuntimeError(f"{' '.join(command)}: {problem}\n{self._log_since_start()}")

    def stop(self, timeout: float = 20) -> None:
        """Shut down cleanly, or by force after `timeout`. `start()` reuses the port and files."""
        self._stop_with(self.stop_signal, timeout)

    def kill(self) -> None:
        """SIGKILL the process and its workers, and wait until they have let go of the port."""
        if self._process is None:
            return
        was_running = self.running
        # A group outlives its leader while a worker remains; once it is empty, its id is not ours.
        if was_running or accepts_connections(self.port):
            self._signal_group(signal.SIGKILL)
        self._process.wait()
        if was_running:
            wait_until(lambda: not accepts_connections(self.port), 10, "the port is still open")

    def restart(self) -> None:
        self.stop()
        self.start()

    def freeze(self) -> None:
        """Stop answering while connections stay open, as a hung host does."""
        self._signal_group(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal_group(signal.SIGCONT)

    def close(self) -> None:
        """Stop for good and delete the files. `log` stays readable."""
        try:
            self.stop()
        finally:
            if self._directory is not None:
                self._final_log = self.log
                shutil.rmtree(self._directory, ignore_errors=True)
                self._directory = None

    def _command(self) -> Sequence[object]:
        raise NotImplementedError

    def _ready(self) -> bool:
        return accepts_connections(self.port)

    def _working_directory(self) -> Path:
        return self.directory

    def _environment(self) -> Mapping[str, str]:
        return os.environ

    def _account(self) -> dict[str, Any]:
        if not self.refuses_root or os.geteuid() != 0:
            return {}
        nobody = pwd.getpwnam("nobody")
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def _log_since_start(self) -> str:
        return self.log[self._earlier_log_length :]

    def _run(self, *command: object) -> None:
        done = subprocess.run(
            [str(part) for part in command],
            cwd=self.directory,
            capture_output=True,
            text=True,
            **self._account(),
        )
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")

    def _signal_group(self, number: int) -> None:
        # macOS answers EPERM for a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def _stop_with(self, number: int, timeout: float) -> None:
        if self._process and self.running:
            self._process.send_signal(number)
            self.thaw()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
        self.kill()


def _with_database(url: str, name: str) -> str:
    parts = urlsplit(url)
    return f"postgresql://{parts.netloc}/{name}" + (f"?{parts.query}" if parts.query else "")


class ExistingPostgres:
    """Makes and drops databases on the server at `url`, whose role needs CREATEDB."""

    def __init__(self, url: str) -> None:
        self.url = url

    def create_database(self) -> str:
        """Return the plain `postgresql://` URL of a new, empty database."""
        name = f"surefoot_{secrets.token_hex(6)}"
        self._execute(f"CREATE DATABASE {name}")
        return _with_database(self.url, name)

    def drop_database(self, url: str) -> None:
        self._execute(f"DROP DATABASE IF EXISTS {urlsplit(url).path[1:]} WITH (FORCE)")

    def _execute(self, statement: str) -> None:
        with psycopg.connect(self.url, autocommit=True, connect_timeout=10) as connection:
            connection.execute(statement)


class Postgres(Service, ExistingPostgres):
    """A new cluster. `fsync=False` is quicker, and loses commits only if the machine goes down."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave.
    refuses_root = True

    def __init__(self, *, fsync: bool = True, settings: Mapping[str, object] | None = None) -> None:
        Service.__init__(self)
        ExistingPostgres.__init__(self, f"postgresql://postgres@{HOST}:{self.port}/postgres")
        newest_first = sorted(
            Path("/usr/lib/postgresql").glob("[1-9]*/bin"),
            key=lambda path: float(path.parent.name),
            reverse=True,
        )
        self.binaries = find_program("initdb", "postgresql", newest_first).resolve().parent
        self._settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 300,
            "fsync": "on" if fsync else "off",
            **(settings or {}),
        }

    def crash(self) -> None:
        """End every backend at once, with no checkpoint, so that `start()` recovers from WAL."""
        # Backends lead their own process groups, so a SIGKILL to ours would leave them running.
        self._stop_with(signal.SIGQUIT, timeout=20)

    def set_read_only(self, url: str, is_read_only: bool) -> None:
        """As in a failover: a connection made to `url` meanwhile stays read-only for good."""
        database, setting = urlsplit(url).path[1:], "default_transaction_read_only"
        change = f"SET {setting} = on" if is_read_only else f"RESET {setting}"
        with psycopg.connect(self.url, autocommit=True, options=f"-c {setting}=off") as connection:
            connection.execute(f"ALTER DATABASE {database} {change}")
            connection.execute(f"ALTER SYSTEM {change}")
            connection.execute("SELECT pg_reload_conf()")

    def close(self) -> None:
        self.crash()
        super().close()

    def _command(self) -> Sequence[object]:
        data = self.directory / "data"
        if not data.exists():
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale"]
            self._run(self.binaries / "initdb", *options, "--no-sync", data)
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        return [self.binaries / "postgres", "-D", data, *settings]

    def _ready(self) -> bool:
        with suppress(psycopg.OperationalError):
            self._execute("SELECT 1")
            return True
        return False


class PgBouncer(Service):
    """PgBouncer in transaction mode, in front of `postgres`."""

    stop_signal = signal.SIGQUIT  # From 1.23, SIGTERM waits for every client to leave.
    refuses_root = True

    def __init__(self, postgres: ExistingPostgres, *, pool_size: int = 20) -> None:
        super().__init__()
        self._program = find_program("pgbouncer", "pgbouncer", [Path("/usr/sbin")])
        self._postgres = postgres
        self._pool_size = pool_size
        self._upstream = psycopg.conninfo.conninfo_to_dict(postgres.url)
        self._user = str(self._upstream.get("user", "postgres"))
        self.url = f"postgresql://{quote(self._user, safe='')}@{HOST}:{self.port}/postgres"

    def create_database(self) -> str:
        """Return a URL that reaches a new, empty database through PgBouncer."""
        return _with_database(self.url, urlsplit(self._postgres.create_database()).path[1:])

    def drop_database(self, url: str) -> None:
        self._postgres.drop_database(url)

    def _command(self) -> Sequence[object]:
        host, port = self._upstream.get("host", HOST), self._upstream.get("port", 5432)
        password = self._upstream.get("password", "")
        (self.directory / "users").write_text(f'"{self._user}" "{password}"\n')
        configuration = [
            "[databases]",
            f"* = host={host} port={port}",
            "[pgbouncer]",
            f"listen_addr = {HOST}",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = trust",
            "auth_file = users",
            "pool_mode = transaction",
            f"default_pool_size = {self._pool_size}",
            "max_client_conn = 500",
            "server_login_retry = 1",
        ]
        (self.directory / "pgbouncer.ini").write_text("\n".join(configuration) + "\n")
        return [self._program, "pgbouncer.ini"]


class Redis(Service):
    """Redis or Valkey without persistence. With `tls`, `url` names the certificate to trust."""

    def __init__(
        self, *, password: str | None = None, tls: bool = False, port: int | None = None
    ) -> None:
        super().__init__(port)
        name = "valkey-server" if shutil.which("valkey-server") else "redis-server"
        self._program = find_program(name, "redis-server")
        self._openssl = find_program("openssl", "openssl") if tls else None
        self._password = password

    @property
    def certificate(self) -> Path:
        return self.directory / "certificate.pem"

    @property
    def url(self) -> str:
        credentials = f":{quote(self._password, safe='')}@" if self._password else ""
        address = f"{credentials}{HOST}:{self.port}/0"
        if self._openssl:
            return f"rediss://{address}?ssl_ca_certs={self.certificate}"
        return f"redis://{address}"

    def flush(self) -> None:
        import redis

        with redis.Redis.from_url(self.url, socket_timeout=10) as client:
            client.flushall()

    @contextmanager
    def failed_over(self) -> Iterator[Callable[[], int]]:
        """A new primary has the address, and open connections lead to what is now its replica.

        Gives a function that counts the replica's READONLY answers.
        """
        import redis

        def count_refusals() -> int:
            return client.info("errorstats").get("errorstat_READONLY", {}).get("count", 0)

        with redis.Redis.from_url(self.url, socket_timeout=10) as client:
            client.config_resetstat()
            client.config_set("port", free_port())
            successor = Redis(port=self.port)
            try:
                successor.start()
                client.replicaof(HOST, self.port)
                yield count_refusals
            finally:
                # First, or the successor's shutdown would wait for its replica.
                client.replicaof("NO", "ONE")
                successor.close()
                client.config_set("port", self.port)

    def _command(self) -> Sequence[object]:
        options: dict[str, object] = {"bind": HOST, "port": self.port, "save": ""}
        if self._password:
            options["requirepass"] = self._password
        if self._openssl:
            if not self.certificate.exists():
                self._make_certificate()
            options |= {
                "port": 0,
                "tls-port": self.port,
                "tls-cert-file": self.certificate,
                "tls-key-file": "key.pem",
                "tls-auth-clients": "no",
            }
        flags = [part for name, value in options.items() for part in (f"--{name}", value)]
        return [self._program, *flags]

    def _make_certificate(self) -> None:
        self._run(
            *(self._openssl, "req", "-x509", "-nodes", "-days", "2", "-newkey", "rsa:2048"),
            *("-subj", "/CN=localhost", "-addext", f"subjectAltName=IP:{HOST},DNS:localhost"),
            *("-keyout", "key.pem", "-out", self.certificate),
        )


class S3(Service):
    """moto's S3 server. Objects live in its memory, so each `start()` gives an empty bucket."""

    stop_signal = signal.SIGKILL

    def __init__(self, *, bucket: str = "responses", prefix: str = "surefoot") -> None:
        super().__init__()
        if not (find_spec("moto") and find_spec("flask")):
            raise MissingService("moto is not installed (pip install 'moto[server]')")
        self.bucket = bucket
        self.url = f"s3://{bucket}/{prefix}"
        self.endpoint = f"http://{HOST}:{self.port}"
        # With explicit credentials, no client goes looking for real ones.
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self) -> None:
        super().start()
        self._client().create_bucket(Bucket=self.bucket)

    def objects(self) -> dict[str, bytes]:
        """The content of every object in the bucket, by key."""
        client = self._client()
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        keys = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
        return {key: client.get_object(Bucket=self.bucket, Key=key)["Body"].read() for key in keys}

    def _client(self) -> Any:
        import boto3

        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=self.env["AWS_REGION"],
            aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
        )

    def _command(self) -> Sequence[object]:
        return [sys.executable, "-m", "moto.server", "--host", HOST, "--port", self.port]

    def _environment(self) -> Mapping[str, str]:
        return {**os.environ, **self.env}
