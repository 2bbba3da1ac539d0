"""The AVX-512 loops, run by a Linux that boots on the Skylake-X of the emulator Bochs."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.helpers import environment
from tests.processors.every_kernel import build

MACHINE = """
cpu: model=corei7_skylake_x, ips=100000000
memory: guest=256, host=256
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console.txt
display_library: term
clock: sync=none
log: bochs.log
"""
# Bochs 2.7 gives the compacted forms of XSAVE a wrong size, and Linux would then turn AVX off.
OPTIONS = "console=ttyS0,115200 quiet panic=-1 mitigations=off noxsaves clearcpuid=xsavec"
# The end of the first process makes Linux panic, and then reset. The debugger stops at that.
DEBUGGER = "c\nq\n"


def run(*command, cwd, **options):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, **options).stdout


def make_boot_disk(folder, program):
    (disk := folder / "disk").mkdir()
    depends = run("apt-cache", "depends", "linux-image-cloud-amd64", cwd=folder, text=True)
    run("apt-get", "download", re.search(r"Depends: (\S+)", depends)[1], cwd=folder)
    run("dpkg-deb", "--extract", *folder.glob("*.deb"), "linux", cwd=folder)
    shutil.copy(*folder.glob("linux/boot/vmlinuz-*"), disk / "linux")
    shutil.copy("/usr/lib/ISOLINUX/isolinux.bin", disk)
    shutil.copy("/usr/lib/syslinux/modules/bios/ldlinux.c32", disk)
    shutil.copy(program, folder / "init")
    (disk / "initrd").write_bytes(run("cpio", "-o", "-H", "newc", cwd=folder, input=b"init"))
    (disk / "isolinux.cfg").write_text(f"default linux initrd=initrd {OPTIONS}\n")
    layout = "-b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table"
    run("genisoimage", *layout.split(), "-o", "boot.iso", disk, cwd=folder)


def emulated_hashes(folder, instructions):
    (folder := folder / instructions).mkdir()
    make_boot_disk(folder, build(folder / "program", instructions))
    (folder / "machine").write_text(MACHINE)
    (folder / "debugger").write_text(DEBUGGER)
    quietly = {"stdin": subprocess.DEVNULL, "env": environment(TERM="dumb"), "timeout": 600}
    run("bochs", "-q", "-f", "machine", "-rc", "debugger", cwd=folder, **quietly)
    return re.findall(r"^kernel .*", (folder / "console.txt").read_text(), re.MULTILINE)


def test_every_kernel_gives_the_bits_of_avx2(tmp_path):
    # Both are emulated, as Bochs rounds a few numbers to fp16 otherwise than a processor does.
    with ThreadPoolExecutor() as pool:
        narrow, wide = pool.map(lambda name: emulated_hashes(tmp_path, name), ["avx2", "avx512"])
    assert wide == narrow
    assert len(set(wide)) > 120
    code = run("objdump", "--disassemble", "avx512/program", cwd=tmp_path)
    assert code.count(b"vsqrtps %zmm") > 100
