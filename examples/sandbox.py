"""Your own agent in the sandbox: one project, no network, and the budget as the only way out."""

import tempfile
from pathlib import Path

import codexbudget
from ccxray_core.testing import FakeProvider, Step, say
from codexbudget.policy import template

AGENT = """
import json, os, pathlib, urllib.request

request = urllib.request.Request(
    os.environ["OPENAI_BASE_URL"] + "/responses",
    json.dumps({"model": "gpt-6.1-sol", "input": "Write a line."}).encode(),
    {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
)
reply = json.load(urllib.request.urlopen(request))
pathlib.Path("line.txt").write_text(reply["output"][0]["content"][0]["text"])
print("The agent sees .env as", repr(open(".env").read()))
"""

with (
    tempfile.TemporaryDirectory() as directory,
    FakeProvider([Step([say("Written from inside.")])]) as provider,
):
    project = Path(directory, "project")
    project.mkdir()
    (project / "agent.py").write_text(AGENT)
    (project / ".env").write_text("PASSWORD=private")
    policy = template(billing="metered") + f'[providers.openai]\nbase_url = "{provider.base_url}"'
    budget = codexbudget.Budget.create(Path(directory, "budget"), policy, api_key="sk-example")

    with codexbudget.Sandbox(project, budget=budget) as sandbox:
        sandbox.run(["python", "agent.py"]).check_returncode()

    print((project / "line.txt").read_text())
