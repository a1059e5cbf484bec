"""The guest's kernel and initramfs, made from the distribution's packages and cached."""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODULES = (
    *("virtio_pci", "9pnet_virtio", "9p", "overlay", "dummy", "veth", "bonding"),
    *("sch_tbf", "sch_netem", "crc32_generic", "rdma_rxe"),
)
# rxe asks for this one at run time on older kernels; newer ones have no such module.
OPTIONAL_MODULES = ("crc32_generic",)
DECOMPRESSORS = {".ko": ["cat"], ".xz": ["xz", "-dc"], ".zst": ["zstd", "-dcq"]}
KERNEL_PART = re.compile(r"linux-(image|binary|modules|modules-extra)-\d+\.\d+\.\d+")


class GuestError(Exception):
    """The guest cannot be made or started."""


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(base, "uccl-py", "soft-roce")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def find_program(name: str) -> str:
    path = shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if path is None:
        raise GuestError(f"{name} is not installed; run {HERE.parent}/setup soft-roce")
    return path


def _output(program: str, *arguments: str | Path, cwd: Path | None = None) -> bytes:
    done = subprocess.run(
        [find_program(program), *arguments],
        cwd=cwd,
        env={**os.environ, "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode:
        raise GuestError(f"{program} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _kernel_parts(package: str) -> set[str]:
    """The versioned packages that hold the kernel and modules of a meta-package."""
    try:
        listing = _output("apt-cache", "depends", "--important", package).decode()
    except GuestError:
        return set()
    parts = set(filter(KERNEL_PART.match, re.findall(r"Depends: (\S+)", listing)))
    return parts.union(*map(_kernel_parts, parts))


def _kernel_packages() -> list[str]:
    release = re.search(r'^VERSION_ID="?([\d.]+)', Path("/etc/os-release").read_text(), re.M)
    # Newest first: seeding the ECMP hash needs Linux 6.11.
    candidates = [
        f"linux-image-generic-hwe-{release[1] if release else ''}",
        "linux-image-6.12-amd64",
        "linux-image-amd64",
        "linux-image-generic",
    ]
    for candidate in candidates:
        if parts := _kernel_parts(candidate):
            return sorted(parts)
    raise GuestError(
        "apt offers no kernel package. The guest needs Debian or Ubuntu, after `apt-get update`"
    )


def _module_name(text: str) -> str:
    return Path(text).name.split(".")[0].replace("-", "_")


def _load_order(tree: Path) -> list[Path]:
    files = {_module_name(path.name): path for path in tree.rglob("*.ko*")}
    built_in = {
        _module_name(line)
        for listing in tree.rglob("modules.builtin")
        for line in listing.read_text().split()
    }
    order: list[Path] = []

    def visit(name: str) -> None:
        if name not in files:
            if name not in built_in and name not in OPTIONAL_MODULES:
                raise GuestError(f"the distribution's kernel has no {name} module")
        elif files[name] not in order:
            needs = _output("modinfo", "-F", "depends", files[name]).decode()
            for dependency in re.findall(r"[\w-]+", needs):
                visit(_module_name(dependency))
            order.append(files[name])

    for name in MODULES:
        visit(name)
    return order


def _build(work: Path) -> Path:
    tree, root, image = work / "tree", work / "root", work / "image"
    (root / "modules").mkdir(parents=True)
    image.mkdir()
    busybox = find_program("busybox")
    if subprocess.run(["ldd", busybox], capture_output=True).returncode == 0:
        raise GuestError(f"{busybox} is dynamically linked; install busybox-static")
    shutil.copy(busybox, root / "busybox")
    shutil.copy(HERE / "init", root / "init")
    (root / "init").chmod(0o755)

    packages = _kernel_packages()
    print(f"soft-roce: making the guest from {', '.join(packages)}", file=sys.stderr)
    _output("apt-get", "download", *packages, cwd=work)
    for package in work.glob("*.deb"):
        _output("dpkg-deb", "-x", package, tree)
    kernel = next((path for path in tree.rglob("vmlinuz*") if not path.is_symlink()), None)
    if kernel is None:
        raise GuestError(f"no kernel in {', '.join(packages)}")
    shutil.copyfile(kernel, image / "kernel")
    for index, module in enumerate(_load_order(tree)):
        plain = _output(*DECOMPRESSORS[module.suffix], module)
        (root / "modules" / f"{index:02}-{_module_name(module.name)}.ko").write_bytes(plain)
    archive = _output("sh", "-c", "./busybox find . | ./busybox cpio -o -H newc", cwd=root)
    (image / "initramfs").write_bytes(archive)
    return image


def prepare() -> Path:
    """Returns a folder that holds `kernel` and `initramfs`, making it on first use."""
    if platform.machine() != "x86_64":
        raise GuestError("the guest needs an x86-64 host; elsewhere, load the rdma_rxe module")
    find_program("qemu-system-x86_64")
    recipe = hashlib.sha256((HERE / "init").read_bytes() + repr(MODULES).encode())
    cache = cache_folder()
    image = cache / f"image-{recipe.hexdigest()[:12]}"
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.exists():
            with tempfile.TemporaryDirectory(dir=cache) as work:
                _build(Path(work)).rename(image)
    return image
