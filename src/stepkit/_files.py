"""Writing a user's file."""

import os
import secrets
from pathlib import Path


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    """Replaces the file only once the new one is complete, so that a full disk loses nothing."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device
        Path(path).write_text(text, encoding="utf-8")
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".stepkit-{secrets.token_hex(6)}")
    try:
        draft.write_text(text, encoding="utf-8")
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()
