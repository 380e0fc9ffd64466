import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """No test starts from a hot set that another has saved."""
    monkeypatch.setattr("hotset.experts.saved.user_cache_path", lambda name: tmp_path / "cache" / name)
