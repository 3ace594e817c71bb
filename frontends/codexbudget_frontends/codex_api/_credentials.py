"""The `credentials` commands, which store and remove API keys."""

import sys

import click

from codexbudget import Installation

from .._cli._lazy_group import json_option
from .._cli._output import print_result
from ._prompts import can_prompt, prompt_user


@click.group()
def credentials() -> None:
    """Store, replace or remove a provider's API key."""


@credentials.command("set")
@click.argument("provider")
def set_key(provider: str) -> None:
    """Store a key, read from a hidden prompt or standard input.

    PROVIDER is openai, anthropic, xai, openai-admin (for the Usage API), tavily, exa or brave.
    """
    credential_store = Installation().keys
    is_rotation = credential_store.has(provider)
    key = (
        prompt_user("API key", "the key on standard input", hide_input=True)
        if can_prompt()
        else credential_store.read_key_stream(sys.stdin.buffer)
    )
    credential_store.set(provider, key)
    print("Stored. The key is used from the next request on.")
    if is_rotation:
        print("No copy of the old key is kept. Revoke it at the provider once running requests have ended.")


@credentials.command("list")
@json_option
def list_keys(as_json: bool) -> None:
    """List the providers that have a key. No key is ever shown."""
    providers = Installation().keys.list_providers()
    print_result({"providers": providers}, "\n".join(providers) or "No key is stored.", as_json=as_json)


@credentials.command("remove")
@click.argument("provider")
def remove_key(provider: str) -> None:
    """Delete the stored key. It stays valid until you revoke it at the provider."""
    Installation().keys.remove(provider)
    print(f"No {provider.lower()} key is stored now.")
