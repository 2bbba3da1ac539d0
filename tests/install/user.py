import os
import subprocess
import sys


class User:
    """A new environment outside the checkout, which borrows torch from the one of `python`."""

    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        subprocess.run([python, "-m", "venv", folder / "env"], check=True)
        where = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
        # A build's isolation hides only the environment's own folders, so those come later.
        self._borrowed = subprocess.check_output(where, text=True)
        (self._packages,) = folder.glob("env/lib/*/site-packages")

    def borrow(self):
        (self._packages / "borrowed.pth").write_text(self._borrowed)

    def run(self, program, *arguments, check=True, **env):
        command = [self.folder / "env/bin" / program, *arguments]
        env = {**os.environ, "PYTHONPATH": "", **env}
        result = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result

    def install(self, target, isolated=False, **options):
        if not isolated:
            self.borrow()
            self.run("pip", "uninstall", "--yes", "setuptools")  # The venv's own may be too old.
        flags = ["--no-deps", "--no-cache-dir", *["--no-build-isolation"] * (not isolated)]
        result = self.run("pip", "install", *flags, target, **options)
        self.borrow()
        return result

    def type(self, line, folder, check=True, **env):
        """Runs a line of the manual in a shell, with the environment activated."""
        path = f"{self.folder / 'env/bin'}{os.pathsep}{env.pop('PATH', os.environ['PATH'])}"
        env = {**os.environ, "PYTHONPATH": "", "VIRTUAL_ENV": str(self.folder / "env"), **env}
        options = {"cwd": folder, "env": {**env, "PATH": path}, "text": True}
        result = subprocess.run(line, shell=True, capture_output=True, **options)
        assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result

    def info(self):
        return self.run("corehooks", "info").stdout

    def demo(self):
        return self.run("corehooks", "demo", "--steps", "20")

    def demo_is_native(self):
        demo = self.demo()
        return "Backend: cpu-" in demo.stdout and "FallbackWarning" not in demo.stderr
