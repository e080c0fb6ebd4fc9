from ranks import REPOSITORY
from unstall.fixes import PATCHES, table


def test_the_manuals_patch_table_is_current():
    assert table.markdown() in (REPOSITORY / "docs" / "patches.md").read_text(encoding="utf-8")


def test_every_patch_says_what_it_does():
    assert [patch.name for patch in PATCHES if not patch.does] == []
