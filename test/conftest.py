import json
import subprocess

import pytest


class Command:
    """Runs the cleave command in a scratch folder."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, *arguments):
        return subprocess.run(["cleave", *map(str, arguments)], cwd=self.folder, capture_output=True, text=True)

    def __call__(self, *arguments):
        done = self.run(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def error(self, *arguments):
        done = self.run(*arguments)
        assert done.returncode == 1, done.stderr
        assert done.stderr.startswith("error: ")
        assert len(done.stderr.splitlines()) <= 6
        assert "frame #" not in done.stderr
        return done.stderr


@pytest.fixture
def cleave(tmp_path):
    return Command(tmp_path)
