"""Applies seeded random operations to a folder, while it holds files, mappings, locks and listings open.

It runs in a sandbox and on the host. No choice depends on the order of a listing or on an inode number,
so the same commands must give the same report on any file system. Commands, one a line:

    steps SEED COUNT   does that many operations, and gives no answer
    wait               answers once they are done
    report             answers with their results, and with what must be the same on any file system
    identity           answers with all that the files show, which nothing but an operation may change
"""

import ctypes
import errno
import fcntl
import json
import mmap
import os
import random
import stat
import struct
import sys
import traceback
import zlib
from contextlib import suppress
from dataclasses import dataclass

NAMES = ["a", "b", "c", "d", "e", "é f", "g" * 255]
SIZES = [0, 1, 100, 4095, 4096, 4097, 20_000, 70_000, 300_000]
MAX_HELD, MAX_MAPPINGS, MAX_LISTINGS, MAX_DEPTH = 8, 6, 3, 6
LOCKED_BYTES = 6
LONG_AGO_NS = 10**18  # only `set_times` gives earlier ones
IMAGE_FOLDERS = ["/etc/apt", "/usr", "/usr/bin", os.path.dirname(json.__file__)]
FILE, FOLDER, LINK, FIFO = stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_SYMLINK_FOLLOW, STATX_BTIME = -100, 0x100, 0x400, 0x800
RENAME_NOREPLACE, RENAME_EXCHANGE, KEEP_SIZE, PUNCH_HOLE, MS_SYNC = 1, 2, 1, 2, 4
FLOCK = struct.Struct("hhqqi4x")

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_long
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.msync.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]


def checked(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def path_of(fd):
    """It leads to a file that has lost its name too."""
    return f"/proc/self/fd/{fd}"


def walk(top, skipped=None):
    """Sorted pairs of a path and its kind."""
    yield top, FOLDER
    for name in sorted(os.listdir(top)) if top != skipped else ():
        path = f"{top}/{name}"
        kind = stat.S_IFMT(os.lstat(path).st_mode)
        yield from walk(path, skipped) if kind == FOLDER else [(path, kind)]


def read_entries(fd, size):
    """Name, inode number, type, and the position after it, as `telldir` gives it. No buffer hides a call."""
    buffer, entries, start = ctypes.create_string_buffer(size), [], 0
    with suppress(FileNotFoundError):  # the folder was removed
        end, data = checked(libc.getdents64(fd, buffer, size)), buffer.raw
        while start < end:
            inode, position, length, kind = struct.unpack_from("QqHB", data, start)
            name = os.fsdecode(data[start + 19 : start + length].partition(b"\0")[0])
            entries.append((name, inode, kind << 12, position))
            start += length
    return entries


def list_from(path, position=0):
    fd, entries = os.open(path, os.O_RDONLY), []
    os.lseek(fd, position, os.SEEK_SET)
    while more := read_entries(fd, 32768):
        entries += more
    os.close(fd)
    return entries


def extents(fd):
    """The runs of data between holes."""
    runs, end = [], 0
    try:
        while True:
            start = os.lseek(fd, end, os.SEEK_DATA)
            end = os.lseek(fd, start, os.SEEK_HOLE)
            runs.append((start, end))
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
    return runs


def locks_on(path):
    """As another process meets them."""
    with open(path, "rb") as file:
        questions = [FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0) for byte in range(LOCKED_BYTES)]
        found = [FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, each))[0] for each in questions]
        for kind in fcntl.LOCK_SH, fcntl.LOCK_EX:
            with suppress(BlockingIOError):
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                found.append(f"flock {kind} is free")
        return found


def birth_of(path, follow):
    buffer, flags = ctypes.create_string_buffer(256), 0 if follow else AT_SYMLINK_NOFOLLOW
    checked(libc.statx(AT_FDCWD, os.fsencode(path), flags, STATX_BTIME, buffer))
    return struct.unpack_from("qI", buffer, 80)


class NothingToPick(Exception):
    pass


@dataclass
class Mapping:
    address: int
    offset: int
    length: int
    is_shared: bool
    is_writable: bool
    fd: int  # O_PATH, so that only the mapping keeps the file open

    def usable(self):
        """Beyond the file's end lies SIGBUS."""
        return max(0, min(self.length, os.fstat(self.fd).st_size - self.offset))

    def pages(self):
        data = ctypes.string_at(self.address, self.usable())
        return [zlib.crc32(data[at : at + mmap.PAGESIZE]) for at in range(0, len(data), mmap.PAGESIZE)]


class Listing:
    """It must give a name that was there throughout exactly once, and none that was never there."""

    def __init__(self, path):
        self.fd = os.open(path, os.O_RDONLY)
        self.seen = []
        self.lasting = self.current()
        self.ever = {name for name, _ in self.lasting}

    def current(self):
        return {(name, inode) for name, inode, _, _ in list_from(path_of(self.fd)) if name.strip(".")}

    def note_changes(self):
        current = self.current()
        self.lasting &= current
        self.ever |= {name for name, _ in current}

    def advance(self, size):
        entries = read_entries(self.fd, size)
        self.seen += entries
        return bool(entries)

    def is_removed(self):
        """ext4 then refuses the positions that it gave."""
        return os.fstat(self.fd).st_nlink == 0

    def go_back(self, share):
        if self.is_removed():
            return
        del self.seen[int(len(self.seen) * share) :]
        os.lseek(self.fd, self.seen[-1][3] if self.seen else 0, os.SEEK_SET)

    def finish(self):
        while self.advance(4096):
            pass
        os.close(self.fd)
        names = [name for name, *_ in self.seen]
        faults = [f"{name} {names.count(name)} times" for name, _ in self.lasting if names.count(name) != 1]
        return sorted(faults) + sorted(set(names) - self.ever - {".", ".."})


class Operations:
    """Each of `WEIGHTS` is a method, whose result or error goes into the log."""

    WEIGHTS = (
        (6, "create write"),
        (4, "open map poke rename advance_listing"),
        (3, "make_folder write_held lock"),
        (2, "append truncate punch_hole read_held exchange link unlink start_listing crowd"),
        (1, "reserve copy_range symlink make_fifo remove_folder chmod set_times set_attribute"),
        (1, "make_nameless name_held unlink_held sync close unmap rewind_listing finish_listing"),
    )

    def __init__(self, top):
        self.top, self.crowded = top, f"{top}/crowded"
        self.held, self.mappings, self.listings, self.log, self.faults = [], [], [], [], []
        self.choices = [name for weight, names in self.WEIGHTS for name in names.split() * weight]
        os.umask(0o022)
        os.mkdir(self.crowded)

    def steps(self, seed, count):
        self.random = random.Random(seed)
        for _ in range(count):
            self.tree = [entry for entry in walk(self.top, self.crowded) if entry[0] != self.crowded]
            name, self.picked = self.random.choice(self.choices), []
            try:
                result = getattr(self, name)()
            except NothingToPick:
                continue
            except OSError as error:
                # POSIX allows either for a folder that is not empty.
                result = errno.errorcode[errno.EEXIST if error.errno == errno.ENOTEMPTY else error.errno]
            self.log.append(f"{name} {self.picked}: {result}".replace(NAMES[-1], "g…"))
            for listing in self.listings:
                listing.note_changes()

    def choose(self, options):
        if not options:
            raise NothingToPick
        index = self.random.randrange(len(options))
        option = options[index]
        self.picked.append(option.removeprefix(self.top) if isinstance(option, str) else index)
        return option

    def pick(self, *kinds):
        return self.choose([path for path, kind in self.tree if kind in kinds])

    def pick_file(self):
        """By its name, or through a descriptor."""
        return path_of(self.choose(self.held)) if self.random.random() < 0.4 else self.pick(FILE)

    def any_name(self):
        folders = [path for path, kind in self.tree if kind == FOLDER]
        shallow = [path for path in folders if path.removeprefix(self.top).count("/") < MAX_DEPTH]
        return f"{self.choose(shallow)}/{self.choose(NAMES)}"

    def size(self):
        size = self.random.choice(SIZES) + self.random.choice([0, 0, self.random.randrange(5000)])
        self.picked.append(size)
        return size

    def data(self):
        size = self.size()
        return bytes(size) if self.random.random() < 0.1 else self.random.randbytes(size)

    def take(self, items):
        item = self.choose(items)
        items.remove(item)
        return item

    def hold(self, fd):
        self.held.append(fd)
        if len(self.held) > MAX_HELD:
            self.close()

    def create(self):
        with open(self.any_name(), self.choose(["xb", "wb"])) as file:
            return file.write(self.data())

    def write(self):
        with open(self.pick_file(), "r+b") as file:
            return os.pwrite(file.fileno(), self.data(), self.size())

    def append(self):
        with open(self.pick_file(), "ab") as file:
            return file.write(self.data()), file.tell()

    def truncate(self):
        os.truncate(self.pick_file(), self.size())

    def allocate(self, mode):
        with open(self.pick_file(), "r+b") as file:
            checked(libc.fallocate(file.fileno(), mode, self.size(), self.size()))

    def punch_hole(self):
        self.allocate(PUNCH_HOLE | KEEP_SIZE)

    def reserve(self):
        self.allocate(self.choose([0, KEEP_SIZE]))

    def copy_range(self):
        with open(self.pick_file(), "rb") as source, open(self.pick_file(), "r+b") as target:
            source.seek(self.size())
            target.seek(self.size())
            left = 0 if os.path.sameopenfile(source.fileno(), target.fileno()) else self.size()
            while left and (copied := os.copy_file_range(source.fileno(), target.fileno(), left)):
                left -= copied
            return left

    def make_folder(self):
        os.mkdir(self.any_name())

    def remove_folder(self):
        folder = self.choose([path for path, kind in self.tree[1:] if kind == FOLDER])
        for path, kind in reversed(list(walk(folder))) if self.choose([True, False]) else [(folder, FOLDER)]:
            (os.rmdir if kind == FOLDER else os.unlink)(path)

    def crowd(self):
        """Makes and removes names in a folder that takes many reads to list."""
        for _ in range(40):
            path = f"{self.crowded}/{self.random.randrange(200):030}"
            os.unlink(path) if os.path.lexists(path) else os.symlink("nowhere", path)

    def symlink(self):
        os.symlink("/nowhere/" + "x" * self.choose([1, 50, 200, 3000]), self.any_name())

    def make_fifo(self):
        os.mkfifo(f"{self.pick(FOLDER)}/fifo")  # a name that `create`, which would block, never opens

    def movable(self):
        return self.choose([path for path, kind in self.tree[1:] if kind != FIFO])

    def move(self, old, new, flags):
        checked(libc.renameat2(AT_FDCWD, os.fsencode(old), AT_FDCWD, os.fsencode(new), flags))

    def rename(self):
        self.move(self.movable(), self.any_name(), self.choose([0, 0, RENAME_NOREPLACE]))

    def exchange(self):
        self.move(self.movable(), self.movable(), RENAME_EXCHANGE)

    def link(self):
        os.link(self.pick(FILE, LINK), self.any_name(), follow_symlinks=False)

    def unlink(self):
        os.unlink(self.pick(FILE, LINK, FIFO))

    def chmod(self):
        """The owner keeps all rights, so that root and an ordinary user get the same results."""
        os.chmod(self.pick(FILE, FOLDER, FIFO), 0o700 | self.random.randrange(0o2000))

    def set_times(self):
        path, time_ns = self.pick(FILE, FOLDER, LINK), self.random.randrange(LONG_AGO_NS)
        # When a write through a mapping moves the time is up to the file system.
        if not any(os.path.samestat(os.lstat(path), os.fstat(each.fd)) for each in self.mappings):
            os.utime(path, ns=(time_ns, time_ns), follow_symlinks=False)

    def set_attribute(self):
        path, name = self.pick(FILE, FOLDER), self.choose(["user.x", "user.y"])
        if self.random.random() < 0.3:
            os.removexattr(path, name)
        else:
            value = self.random.randbytes(self.choose([0, 4, 900]))
            os.setxattr(path, name, value, self.choose([0, 0, os.XATTR_CREATE, os.XATTR_REPLACE]))

    def open(self):
        flags = self.choose([os.O_RDONLY, os.O_RDWR, os.O_RDWR, os.O_RDWR | os.O_APPEND])
        self.hold(os.open(self.pick_file(), flags))

    def make_nameless(self):
        self.hold(os.open(self.pick(FOLDER), os.O_TMPFILE | os.O_RDWR, 0o600))

    def name_held(self):
        old, new = os.fsencode(path_of(self.choose(self.held))), os.fsencode(self.any_name())
        checked(libc.linkat(AT_FDCWD, old, AT_FDCWD, new, AT_SYMLINK_FOLLOW))

    def unlink_held(self):
        status = os.fstat(self.choose(self.held))
        os.unlink(self.choose([path for path, _ in self.tree if os.path.samestat(os.lstat(path), status)]))

    def write_held(self):
        return os.write(self.choose(self.held), self.data())

    def read_held(self):
        fd = self.choose(self.held)
        if self.random.random() < 0.5:
            os.lseek(fd, self.size(), os.SEEK_SET)
        return zlib.crc32(os.read(fd, self.size()))

    def sync(self):
        os.fsync(self.choose(self.held))

    def close(self):
        os.close(self.take(self.held))

    def lock(self):
        fd, command = self.choose(self.held), self.choose([None, fcntl.F_SETLK, fcntl.F_OFD_SETLK])
        if command is None:
            fcntl.flock(fd, self.choose([fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN]) | fcntl.LOCK_NB)
        else:
            kind = self.choose([fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK])
            start, length = self.choose(range(LOCKED_BYTES)), self.choose(range(3))
            fcntl.fcntl(fd, command, FLOCK.pack(kind, os.SEEK_SET, start, length, 0))

    def map(self):
        path, is_shared, is_writable = self.pick_file(), self.choose([True, False]), self.choose([1, 1, 0])
        offset, length = self.choose([0, 0, mmap.PAGESIZE]), self.choose([1, 3, 20]) * mmap.PAGESIZE
        protection = mmap.PROT_READ | mmap.PROT_WRITE * is_writable
        flags = mmap.MAP_SHARED if is_shared else mmap.MAP_PRIVATE
        with open(path, "r+b" if is_shared and is_writable else "rb") as file:
            address = checked(libc.mmap(None, length, protection, flags, file.fileno(), offset))
        os.utime(path)  # see `set_times`
        self.mappings.append(
            Mapping(address, offset, length, is_shared, is_writable, os.open(path, os.O_PATH))
        )
        if len(self.mappings) > MAX_MAPPINGS:
            self.unmap()

    def poke(self):
        mapping = self.choose([each for each in self.mappings if each.is_writable and each.usable()])
        start = self.random.randrange(mapping.usable())
        data = self.random.randbytes(min(self.choose([1, 100, 5000]), mapping.usable() - start))
        ctypes.memmove(mapping.address + start, data, len(data))
        return mapping.pages()

    def unmap(self):
        mapping = self.take(self.mappings)
        checked(libc.munmap(mapping.address, mapping.length))
        os.close(mapping.fd)

    def start_listing(self):
        self.listings.append(Listing(self.crowded if self.choose([True, False]) else self.pick(FOLDER)))
        self.listings[-1].advance(300)
        if len(self.listings) > MAX_LISTINGS:
            self.finish_listing()

    def advance_listing(self):
        self.choose(self.listings).advance(self.choose([300, 1000]))

    def rewind_listing(self):
        self.choose(self.listings).go_back(self.random.random())

    def finish_listing(self):
        self.faults += [f"a listing gave {fault}" for fault in self.take(self.listings).finish()]


def files_of(operations):
    """A label, a path, and whether the path is a link to follow."""
    for path, _ in walk(operations.top):
        yield path.removeprefix(operations.top) or "/", path, False
    for label, fds in (
        ("descriptor", operations.held),
        ("mapping", [each.fd for each in operations.mappings]),
        ("listing", [each.fd for each in operations.listings]),
    ):
        yield from ((f"{label} {index}", path_of(fd), True) for index, fd in enumerate(fds))


def portable_facts(operations):
    """Leaves out what file systems may do differently: numbers, clocks, blocks, orders, folders' sizes."""
    found, first_labels, faults = {}, {}, list(operations.faults)
    for label, path, follow in files_of(operations):
        status = os.stat(path, follow_symlinks=follow)
        kind = stat.S_IFMT(status.st_mode)
        names = [name for name in os.listxattr(path, follow_symlinks=follow) if name.startswith("user.")]
        facts = found[label] = {
            "mode": oct(status.st_mode),
            "is mine": (status.st_uid, status.st_gid) == (os.getuid(), os.getgid()),
            "same file as": first_labels.setdefault((status.st_dev, status.st_ino), label),
            "set time": status.st_mtime_ns if status.st_mtime_ns < LONG_AGO_NS else None,
            "attributes": {name: zlib.crc32(os.getxattr(path, name)) for name in sorted(names)},
        }
        if kind != FOLDER:
            facts |= {"links": status.st_nlink, "size": status.st_size}
        if kind == LINK:
            facts["target"] = zlib.crc32(os.fsencode(os.readlink(path)))
        if kind == FILE:
            with open(path, "rb") as file:
                runs = extents(file.fileno())
                data = os.pread(file.fileno(), status.st_size + 1, 0)
            facts |= {"contents": (len(data), zlib.crc32(data)), "locks": locks_on(path)}
            if sum(end - start - data.count(0, start, end) for start, end in runs) != len(data) - data.count(
                0
            ):
                faults.append(f"{label} has data in a hole")
        if kind == FOLDER:
            entries = list_from(path)
            facts["names"] = sorted(name for name, *_ in entries)
            for name, inode, listed_kind, _ in entries:
                actual = os.lstat(f"{path}/{name}")
                if (inode, listed_kind) != (actual.st_ino, stat.S_IFMT(actual.st_mode)):
                    faults.append(f"readdir and stat disagree on {name} in {label}")
    for index, fd in enumerate(operations.held):
        found[f"descriptor {index}"]["offset"] = os.lseek(fd, 0, os.SEEK_CUR)
    for index, mapping in enumerate(operations.mappings):
        found[f"mapping {index}"] |= {"is shared": mapping.is_shared, "pages": mapping.pages()}
    return {"files": found, "faults": faults, "log": operations.log}


def identity(operations):
    # Writing back may move a file's times at any moment, with or without a fork.
    for mapping in operations.mappings:
        checked(libc.msync(mapping.address, mapping.length, MS_SYNC))
    image = [f"{top}/{name}" for top in IMAGE_FOLDERS for name in ["", *sorted(os.listdir(top))[:40]]]
    image += ["/", "/usr/bin/perl", os.path.realpath(sys.executable)]

    found = portable_facts(operations)["files"]
    for label, path, follow in [*files_of(operations), *((f"image {path}", path, False) for path in image)]:
        status = os.stat(path, follow_symlinks=follow)
        facts = found.setdefault(label, {})
        facts |= {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        facts["birth"] = birth_of(path, follow)
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                facts["extents"] = extents(file.fileno())
        if stat.S_ISDIR(status.st_mode):
            facts["entries"] = list_from(path)
    for index, listing in enumerate(operations.listings):
        if not listing.is_removed():
            position = os.lseek(listing.fd, 0, os.SEEK_CUR)
            rest = list_from(path_of(listing.fd), position)
            found[f"listing {index}"] |= {"position": position, "rest": rest}
    return found


def answer(observe, operations):
    """From another process, since closing any descriptor of a file drops this one's POSIX locks on it."""
    if os.fork() == 0:
        try:
            print(json.dumps(observe(operations)), flush=True)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if status := os.wait()[1]:
        sys.exit(f"{observe.__name__} ended with wait status {status}")


def main(top):
    operations = Operations(top)
    for line in sys.stdin:
        command, *arguments = line.split()
        if command == "steps":
            operations.steps(*map(int, arguments))
        elif command == "wait":
            print("done", flush=True)
        else:
            answer({"report": portable_facts, "identity": identity}[command], operations)


main(*sys.argv[1:])
