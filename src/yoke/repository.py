"""One revision of a repository on the hub, and its copy in the hub client's cache.

The client takes a third of a second to import, before any worker can start, and sets no time limit on its
questions to the hub. So the cache is read here, and every question has a deadline.
"""

import json
import logging
import re
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from fnmatch import filter as matching
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote
from urllib.request import urlopen

from huggingface_hub import constants

from yoke.errors import StartError
from yoke.jsonfile import read_json

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
# Makes sure of the files that match some patterns, and gives their folder.
Fetch = Callable[[list[str]], Path]

_SECONDS_IF_CACHED = 3
_SECONDS = 20
_COMMIT = re.compile("[0-9a-f]{40}")


class Repository:
    def __init__(self, name: str, revision: str | None, cache: str | None) -> None:
        self._name, self._revision = name, revision or "main"
        self._cache = Path(cache or constants.HF_HUB_CACHE).expanduser().resolve()
        self._root = self._cache / "--".join(["models", *name.split("/")])
        self._pinned = bool(_COMMIT.fullmatch(self._revision))
        self._ref = self._root / "refs" / self._revision

    def obtain(self, gather: Callable[[Fetch], Path], *, whole: bool) -> Path:
        """The newest commit's folder, or the cached one's if that has all that `gather` fetches and the
        hub fails. Only a `whole` download replaces the cached commit, and only once it is complete.
        """
        cached = None
        with suppress(OSError, StartError):
            commit = self._revision if self._pinned else self._ref.read_text().strip()
            cached = gather(partial(self._from_cache, commit))
        if cached and constants.HF_HUB_OFFLINE:
            return cached
        try:
            commit = self._latest(cached is not None)
            if cached and cached.name == commit and self._listing(commit).exists():
                return cached
            # The first download lists the commit's files, and the client keeps the list.
            _within(_SECONDS, lambda: self._from_hub(commit, ["config.json", "tokenizer_config.json"]))
            folder = gather(partial(self._from_hub, commit))
        except StartError:
            raise
        except Exception as error:  # the client also lets its HTTP library's errors through
            reason = self._reason(error)
            if cached:
                logger.warning("Using the cached %s (commit %.7s): %s", self._name, cached.name, reason)
                return cached
            raise StartError(
                f"{self._name} is not a folder, and the hub did not supply it: {reason}", "model-not-found"
            ) from None
        if not self._pinned and (whole or not self._ref.exists()):
            self._remember(commit)
        return folder

    def _latest(self, cached: bool) -> str:
        def ask() -> str:
            if cached:
                # The usual start needs no more than this. A private repository needs the client's token.
                path = f"{quote(self._name)}/revision/{quote(self._revision, safe='')}"
                with (
                    suppress(Exception),
                    urlopen(f"{constants.ENDPOINT}/api/models/{path}", None, _SECONDS) as reply,
                ):
                    return str(json.load(reply)["sha"])
            from huggingface_hub import model_info

            return str(model_info(self._name, revision=self._revision, timeout=_SECONDS).sha)

        return self._revision if self._pinned else _within(_SECONDS_IF_CACHED if cached else _SECONDS, ask)

    def _listing(self, commit: str) -> Path:
        return self._root / "trees" / f"{commit}.json"

    def _from_cache(self, commit: str, patterns: list[str]) -> Path:
        """Older clients kept no list of a commit's files. Then what is there has to do."""
        folder, listing = self._root / "snapshots" / commit, self._listing(commit)
        folder.stat()
        files = read_json(listing).get("files", ()) if listing.exists() else ()
        for pattern in patterns:
            for name in matching(files, pattern):
                (folder / name).stat()
        return folder

    def _from_hub(self, commit: str, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        if self._listing(commit).exists():
            with suppress(FileNotFoundError):  # the client would draw bars, or warn that nothing matches
                return self._from_cache(commit, patterns)
        with disable_progress_bars() if "config.json" in patterns else nullcontext():
            return Path(
                snapshot_download(self._name, revision=commit, cache_dir=self._cache, allow_patterns=patterns)
            )

    def _remember(self, commit: str) -> None:
        with suppress(OSError):  # a read-only cache may have held every file
            self._ref.parent.mkdir(parents=True, exist_ok=True)
            draft = self._ref.with_name(uuid.uuid4().hex)  # another start may be reading the ref
            draft.write_text(commit)
            draft.replace(self._ref)

    def _reason(self, error: Exception) -> str:
        if constants.HF_HUB_OFFLINE:
            return f"HF_HUB_OFFLINE is set, and {self._cache} has no complete copy of {self._revision}."
        if isinstance(error, OSError) and error.errno:
            return f"{error}. Models are kept in {self._cache}, and --download-dir names another folder."
        text = " ".join(str(error).split())
        return text if constants.ENDPOINT in text else f"{constants.ENDPOINT}: {text}"


def _within(seconds: float, call: Callable[[], Result]) -> Result:
    """A socket's time-out covers neither a name lookup nor a reply that drips."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"no answer in {seconds:g} s.")
    return outcome.result()
