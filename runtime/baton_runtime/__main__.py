"""`python -m baton_runtime worker|router|files|store`: the processes that pods and `baton serve` run."""

import argparse
import logging
import os
import signal
import threading

from baton_runtime import logs
from baton_runtime.equivalents import AdvisingParser
from baton_runtime.options import (
    API_KEY_ENV,
    EXIT_MISCONFIGURED,
    LIVE_CONFIG_ENV,
    PEERS_ENV,
    RESPONSE_RETENTION_SECONDS,
    SECRET_ENV,
    STORE_PASSWORD_ENV,
    ConfigurationError,
    EngineOptions,
    ErrorLine,
    add_lora_flag,
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m baton_runtime", epilog=f"Each needs ${SECRET_ENV}.")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=AdvisingParser)
    worker = commands.add_parser("worker", help="run a prefill or decode worker", allow_abbrev=False)
    router = commands.add_parser(
        "router", help="run a router", epilog=f"${API_KEY_ENV} sets the API key.", allow_abbrev=False
    )
    files = commands.add_parser("files", help="serve a folder of adapters to the workers", allow_abbrev=False)
    files.add_argument("--folder", required=True)
    store = commands.add_parser("store", help="run the KV store that workers share", allow_abbrev=False)
    store.add_argument("--size", required=True, help="its memory, such as 100Gi")
    for command in (worker, router, files, store):
        command.add_argument("--host", default="127.0.0.1", help="the IP address to listen on")
        command.add_argument("--port", type=int, default=8000, help="the HTTP port; 0 takes a free one")
        command.add_argument("--exit-with-stdin", action="store_true", help="die when standard input closes")
    for command in (worker, router, store):
        command.add_argument("--address-file", help="write host:port here once listening")
    for command in (worker, store):
        command.add_argument(
            "--advertise-host", help="the IP address at which peers reach it; default: --host"
        )
    for command in (worker, router):
        command.add_argument(
            "--drain-timeout", type=float, default=600, help="seconds to finish requests after SIGTERM"
        )

    worker.add_argument("--role", choices=["prefill", "decode"], required=True)
    worker.add_argument("--model", required=True, help="a Hugging Face id, a URL or a folder")
    worker.add_argument("--model-revision", help="a branch, tag or commit on the Hub, or a store's digest")
    worker.add_argument(
        "--device", default="auto", help="auto, cpu, cuda or cuda:N; or a list of one for each rank here"
    )
    worker.add_argument(
        "--device-share",
        type=float,
        help="a rank's share of its device's memory, from 0 to 1; default: equal",
    )
    worker.add_argument(
        "--host-share",
        type=float,
        default=1,
        help="its share of the host's memory, for the default host cache",
    )
    worker.add_argument("--kv-store", help="HOST:PORT of the KV store; default: none")
    worker.add_argument("--nnodes", type=int, default=1, help="how many nodes share the replica's ranks")
    worker.add_argument("--node-rank", type=int, default=0, help="which of them this is; node 0 leads")
    worker.add_argument(
        "--dist-init-addr", help="HOST:PORT at which node 0 awaits the others; the same on all"
    )
    worker.add_argument("--local-rank", type=int, default=0, help=argparse.SUPPRESS)
    add_lora_flag(worker)
    EngineOptions.add_flags(worker)

    router.add_argument("--served-model-name", required=True)
    router.add_argument(
        "--served-adapter-name",
        action="append",
        default=[],
        help="an adapter to list, and to wait for, even while no worker has it; repeatable",
    )
    router.add_argument(
        "--workers",
        action="append",
        required=True,
        help="where to look for workers: dns:NAME:PORT, dir:FOLDER of address files, or HOST:PORT",
    )
    router.add_argument(
        "--hold-timeout",
        type=float,
        default=0,
        help="seconds that a request may wait for a first worker to be started; 0 refuses it at once",
    )
    router.add_argument(
        "--allowed-image-host",
        action="append",
        default=[],
        help="NAME or NAME:PORT, from which requests' images may be fetched; repeatable",
    )
    router.add_argument(
        "--allowed-origin",
        action="append",
        default=[],
        help="an origin whose web pages may call the API (CORS); repeatable",
    )
    router.add_argument(
        "--live-config",
        default=os.environ.get(LIVE_CONFIG_ENV),
        help="a JSON file with the tenants and adapters. It is reread, and `PUT /config` replaces it",
    )
    router.add_argument(
        "--peers",
        default=os.environ.get(PEERS_ENV),
        help="dns:NAME:PORT of all routers; this one listens for them on that port",
    )
    router.add_argument(
        "--response-store",
        help=f"the URL of a Valkey or Redis server, with ${STORE_PASSWORD_ENV}; default: the routers' memory",
    )
    router.add_argument("--response-store-scope", help="the service's name there; default: the model's")
    router.add_argument(
        "--response-retention",
        type=float,
        default=RESPONSE_RETENTION_SECONDS,
        help="seconds for which a response is stored after it was made or last continued",
    )
    return parser


def _die_when_stdin_closes() -> None:
    """The launcher holds the pipe's other end, so this works even when it is killed."""
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGKILL)


def main() -> int:
    # There is nothing to drain until the router or worker sets its own handler. A pod starts with it blocked.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    flags = build_parser().parse_args()
    logs.configure()
    logging.getLogger("baton_runtime").setLevel(logging.INFO)
    if flags.exit_with_stdin:
        threading.Thread(target=_die_when_stdin_closes, daemon=True).start()
    try:
        if not (secret := os.environ.get(SECRET_ENV)):
            raise ConfigurationError(f"set {SECRET_ENV} to the same secret for all routers and workers")
        if flags.command == "router":
            from baton_runtime.router.process import run
        elif flags.command == "files":
            from baton_runtime.checkpoint.claim_server import run
        elif flags.command == "store":
            from baton_runtime.kv_transfer.store.server import run
        else:
            from baton_runtime.worker.process import run
        return run(flags, secret)
    except ConfigurationError as error:
        logs.write_error(f"{ErrorLine(error.code, str(error))}\n")
        return EXIT_MISCONFIGURED


if __name__ == "__main__":
    with logs.unblocked():
        status = main()
    os._exit(status)  # a thread inside a download, a step or a transfer cannot be joined
