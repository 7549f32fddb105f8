from pathlib import Path

from scheduler_svc.core.state.lifecycle import diagram


def test_the_docs_show_the_transition_table():
    page = Path(__file__).parents[4] / "docs" / "architecture.md"
    assert f"```mermaid\n{diagram()}\n```" in page.read_text(), diagram()
