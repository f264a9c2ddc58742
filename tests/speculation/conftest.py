import pytest
from speculation.drafts import alphabet_ids, save_narrow_llama, save_random_head

from fleetwing.backends.cpu.store import CPUBlockStore


@pytest.fixture(scope="session")
def base(tmp_path_factory, smol_folder):
    return save_narrow_llama(tmp_path_factory.mktemp("base"), smol_folder, num_hidden_layers=6)


@pytest.fixture(scope="session")
def small(tmp_path_factory, smol_folder):
    """Its layers are the first of `base`, so it agrees with that more often than chance would."""
    return save_narrow_llama(tmp_path_factory.mktemp("small"), smol_folder, num_hidden_layers=4)


@pytest.fixture(scope="session")
def head(tmp_path_factory, base):
    return save_random_head(tmp_path_factory.mktemp("head"), base, alphabet_ids(base))


@pytest.fixture(scope="session", params=["lookup", "draft", "eagle", "auto"])
def drafting(request, small, head):
    """The keywords for each drafter, and for two at once. The tree is fixed, so no clock has a say."""
    draft = {"lookup": None, "draft": small, "eagle": head, "auto": head}[request.param]
    tree = {"draft_top_k": 5, "draft_steps": 4, "draft_tree_size": 24}
    return {"speculation": request.param, "draft_model": draft, **tree}


@pytest.fixture
def moves(monkeypatch):
    """Every slot that is moved, which happens only when a draft token off the first branch is accepted."""
    moved, move_slots = [], CPUBlockStore.move_slots

    def spy(self, group, table, moves):
        moved.extend(moves)
        move_slots(self, group, table, moves)

    monkeypatch.setattr(CPUBlockStore, "move_slots", spy)
    return moved
