"""The command line of `octavo batch`."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from octavo.cli import options
from octavo.cli.terminal import progress_bar, warn
from octavo.config.flags import with_setting_flags
from octavo.errors import StartupError

EXIT_ROWS_FAILED = 3  # 1 is for a run that stopped, and 2 for a wrong command line
_INPUT_HELP = "JSON Lines: rows with prompt or messages, or OpenAI's batch format."
_MODEL_HELP = "The model for rows that name none. By default the server's first."
_LOCAL_HELP = "Load this model here, and use no server. The flags after --concurrency are for it."
_LOCAL_SETTINGS = (
    *("served_model_name", "revision", "download_dir", "local_files_only", "hf_overrides"),
    *("backend", "trust_remote_code", "onnx_file", "lora_modules", "language_model_only"),
    *("allowed_media_domains", "chat_template", "override_generation_config", "seed", "device"),
    *("quantization", "dtype", "threads", "enforce_eager", "max_model_len", "kv_cache_dtype"),
    *("gpu_memory_utilization", "max_num_seqs", "max_num_batched_tokens", "draft_model"),
)
_CONCURRENCY_HELP = "Requests to send at once. By default 32, or with --local max_num_seqs."


@with_setting_flags(*_LOCAL_SETTINGS)
def batch(
    source: Annotated[Path, Argument(metavar="IN", help=_INPUT_HELP)],
    out: Annotated[Path, Argument(metavar="OUT", help="The output. If it exists, it is resumed.")],
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ClientKey = None,
    model: Annotated[str | None, Option(help=_MODEL_HELP)] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The limit for rows with none.")] = None,
    local: Annotated[str | None, Option(metavar="MODEL", help=_LOCAL_HELP)] = None,
    concurrency: Annotated[int | None, Option(min=1, max=4096, help=_CONCURRENCY_HELP)] = None,
    **flags: Any,
) -> None:
    """Run a file of requests: against a running server at low priority, or with --local."""
    from octavo.cli.batch.rows import Defaults
    from octavo.cli.batch.run import run_batch
    from octavo.cli.http_client import Server

    given = {name: value for name, value in flags.items() if value is not None}
    if given and not local:
        raise BadParameter(f"--{min(given).replace('_', '-')} needs --local")
    if local and url != options.DEFAULT_URL:
        raise BadParameter("give --url or --local, not both")
    server, defaults = Server(url, api_key), Defaults(model, max_tokens)
    with contextlib.ExitStack() as stack:
        if local:
            from octavo.library.local_model import local_settings
            from octavo.library.local_server import local_server

            if not source.exists():  # said before the model takes its time to load
                raise StartupError(f"{source} does not exist")
            settings = local_settings({"model": local} | given)
            server = Server("localhost", socket=stack.enter_context(local_server(settings)))
            concurrency = concurrency or settings.max_num_seqs
        progress = stack.enter_context(progress_bar("Reading the input", "Running", "requests"))
        totals = run_batch(server, source, out, defaults, concurrency or 32, progress)
    print(f"{out} has {totals.answers} answers and {totals.errors} errors")
    if totals.errors:
        warn("the same command tries the failed rows again")
        raise Exit(EXIT_ROWS_FAILED)
