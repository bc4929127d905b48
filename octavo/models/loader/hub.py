"""Downloads from a model hub, or from a mirror that gives a commit's files but not their list."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.file_download import REGEX_COMMIT_HASH


def download(
    model: str,
    patterns: list[str],
    leaving: list[str] | None,
    revision: str | None,
    cache_dir: str | None,
    local_files_only: bool,
) -> Path:
    """The folder in the cache with the files that match `patterns` and not `leaving`."""

    def one_by_one(listed: Iterable[str]) -> Path | None:
        commit = huggingface_hub.resolve_revision(model, revision=revision, cache_dir=cache_dir)
        names = {*listed, *(name for name in patterns if set(name).isdisjoint("*?[/\\"))}
        found = None
        for name in sorted(names):
            if _matches(name, patterns) and not _matches(name, leaving or []):
                try:
                    file = huggingface_hub.hf_hub_download(
                        model, name, revision=commit, cache_dir=cache_dir
                    )
                    found = Path(file).parents[name.count("/")]
                except errors.EntryNotFoundError as error:
                    if not _is_absent(error):
                        raise
        return found

    try:
        folder = Path(
            huggingface_hub.snapshot_download(
                model,
                revision=revision,
                cache_dir=cache_dir,
                local_files_only=local_files_only,
                allow_patterns=patterns,
                ignore_patterns=leaving,
            )
        )
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        if _is_absent(error) and (found := one_by_one(_likely_names(model, revision))):
            return found
        raise
    if local_files_only or _was_listed(model, folder.name, cache_dir):
        return folder
    # Without a list the client gives whatever part of the model the cache has.
    try:
        names = _likely_names(model, revision)
    except Exception:  # no hub to ask, in the words of whichever HTTP library the client has
        return folder
    return one_by_one(names) or folder


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_absent(error: Exception) -> bool:
    """A 404 without the hub's headers comes bare or as a failure to connect, by client version."""
    return any(
        isinstance(each, errors.HfHubHTTPError) and each.response.status_code == 404
        for each in (error, error.__cause__)
    )


def _was_listed(model: str, commit: str, cache_dir: str | None) -> bool:
    try:
        huggingface_hub.get_cached_repo_tree(model, revision=commit, cache_dir=cache_dir)
    except errors.CachedRepoTreeNotFoundError:
        return False
    return True


def _likely_names(model: str, revision: str | None) -> list[str]:
    """The branch's file names. For a commit, those of the default branch have to do."""
    branch = None if revision and REGEX_COMMIT_HASH.fullmatch(revision) else revision
    files = huggingface_hub.model_info(model, revision=branch).siblings or []
    return [file.rfilename for file in files]
