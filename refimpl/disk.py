"""What a safe write needs of the file system: a lock, a temporary file, access rights, a sync."""

import errno
import hashlib
import os
import secrets
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

_NOT_OFFERED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.ENOLCK, errno.ENOTTY)
_ACL = "system.posix_acl_access"
_NOTE = ".refimpl-output-"
_held: set[tuple[int, int, Path]] = set()


@contextmanager
def locked(
    path: str | os.PathLike[str],
    on_wait: Callable[[], None] | None = None,
    *,
    only_reads: bool = False,
) -> Iterator[None]:
    """One thread of one process at a time, which may ask again. `path` need not exist.

    The lock's file lasts only while it is held, so that it shuts out no later owner of `path`.
    One who `only_reads` goes on without it where that file cannot be made.
    """
    file = Path(os.path.realpath(path))
    if (holder := (os.getpid(), threading.get_ident(), file)) in _held:
        yield
        return
    with ExitStack() as stack:
        try:
            _acquire(file, stack, on_wait)
            stack.callback(_held.discard, holder)
            _held.add(holder)
        except OSError as error:
            if not only_reads:
                name = error.filename if os.path.lexists(lock_file(file)) else os.fspath(path)
                raise OSError(error.errno, error.strerror, name) from error
        yield


def lock_file(file: Path) -> Path:
    return file.with_name(f".{os.fsencode(file.name)[:200].decode(errors='ignore')}.lock")


@contextmanager
def staged(
    target: Path, private: bool, guard: Callable[[], AbstractContextManager[None]] = nullcontext
) -> Iterator[IO[bytes]]:
    """A temporary file that replaces `target` when the block ends, inside `guard`.

    On Linux it has no name until then, so a kill leaves nothing. `sweep` is for the rest.
    """
    with temporary_for(target, private) as (file, temporary):
        yield file
        file.flush()
        sync(file.fileno())
        with guard():
            if not temporary.exists():  # with a descriptor, Python's link follows the symbolic one
                os.link(f"/proc/self/fd/{file.fileno()}", temporary, src_dir_fd=file.fileno())
            if sys.platform == "win32":  # which renames no open file
                file.close()
            os.replace(temporary, target)


@contextmanager
def temporary_for(target: Path, private: bool) -> Iterator[tuple[IO[bytes], Path]]:
    """With the access rights of `target`, and the name that it has or can be given."""
    sweep(target.parent)
    temporary = target.with_name(f"{_temporary_prefix(target)}{secrets.token_hex(8)}.tmp")
    mode = 0o600 if private or target.exists() else 0o666
    with ExitStack() as stack:
        stack.callback(temporary.unlink, missing_ok=True)
        if (descriptor := _nameless(target.parent, mode)) is None:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
            descriptor = os.open(temporary, flags, mode)
        file = stack.enter_context(open(descriptor, "wb"))
        _flock(descriptor, wait=True)  # which tells `sweep` that its writer lives
        if not _copy_access(target, descriptor) and private:
            raise PermissionError(errno.EPERM, "only a member of its group can keep that group")
        yield file, temporary


def restrict(descriptor: int) -> None:
    """To its owner."""
    if sys.platform != "win32":
        with suppress(OSError):  # some mounts have no modes
            os.fchmod(descriptor, 0o600)


@contextmanager
def noting(target: str | os.PathLike[str], stores: Iterable[Path]) -> Iterator[None]:
    """While `target` is written, a note beside each store tells `sweep` of its folder."""
    folder = Path(os.path.realpath(target)).parent
    with ExitStack() as stack:
        for store in (store for store in stores if store.parent != folder):
            with suppress(OSError):  # whoever may only read a store may still export it
                note = store.with_name(f"{_NOTE}{secrets.token_hex(8)}.tmp")
                file = stack.enter_context(open(note, "xb", buffering=0))
                stack.callback(_remove, note)
                _flock(file.fileno(), wait=True)
                _copy_access(store, file.fileno())
                file.write(os.fsencode(folder))
        yield


def sweep(folder: Path, follow: bool = True) -> None:
    """Remove the temporary files of killed writes. They may hold rows that are erased since."""
    for leftover in folder.glob(".refimpl-*-*.tmp"):
        if (is_note := leftover.name.startswith(_NOTE)) and not follow:
            continue
        with suppress(OSError, ValueError):
            with open(leftover, "rb") as file:
                _flock(file.fileno(), wait=False, shared=True)
                if is_note:
                    sweep(folder / os.fsdecode(file.read(4096)), follow=False)
            leftover.unlink()


def leftovers(path: str | os.PathLike[str]) -> list[Path]:
    """The temporary files of writes to `path`."""
    target = Path(os.path.realpath(path))
    return list(target.parent.glob(f"{_temporary_prefix(target)}*.tmp"))


def sync(descriptor: int) -> None:
    """On macOS, `fsync` stops at the drive's cache, which a power cut empties."""
    if sys.platform != "win32" and (full := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full)
            return
        except OSError as error:
            if error.errno not in _NOT_OFFERED:
                raise
    os.fsync(descriptor)


def sync_folder(path: Path) -> None:
    """A rename or a new entry must itself reach the disk, where the file system can be asked."""
    if os.name != "posix":
        return
    try:
        folder = os.open(path, os.O_RDONLY)
        try:
            sync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        # Some mounts cannot sync a folder, and one that we may only write to cannot be opened.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF, errno.EACCES):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def _acquire(file: Path, stack: ExitStack, on_wait: Callable[[], None] | None) -> None:
    lock = lock_file(file)
    while True:
        with ExitStack() as attempt:
            descriptor = _open_lock(lock, file)
            attempt.callback(os.close, descriptor)
            try:
                has_flock = _flock(descriptor, wait=False)
            except BlockingIOError:
                if on_wait is not None:
                    on_wait()
                has_flock, on_wait = _flock(descriptor, wait=True), None
            if not has_flock:
                from filelock import FileLock

                stack.callback(_remove, lock)
                stack.enter_context(FileLock(lock.with_suffix(".portable.lock")))
                return
            with suppress(FileNotFoundError):  # the last holder has removed this one
                if os.path.samestat(os.fstat(descriptor), lock.stat()):
                    attempt.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork shares it
                    attempt.callback(_remove, lock)
                    stack.push(attempt.pop_all())
                    return


def _open_lock(lock: Path, file: Path) -> int:
    no_link = getattr(os, "O_NOFOLLOW", 0)
    while True:
        with suppress(FileExistsError):
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            _copy_access(file, descriptor)
            return descriptor
        with suppress(FileNotFoundError):
            # NFS needs the right to write. A local disk locks another user's file without it.
            return os.open(lock, (os.O_RDWR if os.access(lock, os.W_OK) else os.O_RDONLY) | no_link)


def _remove(lock: Path) -> None:
    with suppress(OSError):
        lock.unlink()


def _flock(descriptor: int, wait: bool, shared: bool = False) -> bool:
    """False where there are no such locks. It raises `BlockingIOError` if it would have to wait."""
    if sys.platform == "win32":
        return False
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise
        return False
    return True


def _nameless(folder: Path, mode: int) -> int | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


def _copy_access(original: Path, descriptor: int) -> bool:
    """Owner, group, mode and ACL, as far as this user may. False if a group's rights would move."""
    if sys.platform == "win32" or not original.is_file():
        return True
    old = original.stat()
    mode = stat.S_IMODE(old.st_mode)
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
    is_kept = os.fstat(descriptor).st_gid == old.st_gid or (mode >> 3) & 7 == mode & 7
    with suppress(OSError):  # some mounts have no modes
        os.fchmod(descriptor, mode if is_kept else mode & ~0o070 | (mode & 7) << 3)
    if is_kept and hasattr(os, "getxattr"):
        with suppress(OSError):
            os.setxattr(descriptor, _ACL, os.getxattr(original, _ACL))
    with suppress(OSError):  # only root gives a file away
        os.fchown(descriptor, old.st_uid, -1)
    return is_kept


def _temporary_prefix(target: Path) -> str:
    # A hash, since the name itself may already be as long as the file system allows.
    return f".refimpl-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}-"
