from ranks import REPOSITORY
from unstall.fixes import table


def test_the_manuals_patch_table_is_current():
    assert table.markdown() in (REPOSITORY / "docs" / "patches.md").read_text(encoding="utf-8")
