"""`metamonkey list`."""


def test_list_shows_components_with_their_settings(command, refused):
    printed = command("list")
    for part in ("topk", "ratio=0.01", "per-fedavg", "adamw_8bit", "matching", "dirichlet", "anil"):
        assert part in printed
    assert "topk" not in command("list", "defences")
    assert command("list", "Algorithm") == command("list", "strategies")
    assert "Did you mean 'defences'" in refused("list", "defenses")
