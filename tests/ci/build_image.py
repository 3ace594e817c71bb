"""Builds the sandbox's Docker image, as the first test that needs it would."""

from codexbudget.policy import SandboxSettings
from codexbudget.sandbox import choose_backend
from policies import get_image_settings

if __name__ == "__main__":
    choose_backend("docker", SandboxSettings(**get_image_settings())).prepare(print)
