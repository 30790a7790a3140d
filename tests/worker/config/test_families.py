import pytest

from fourstroke.worker.config.families import FAMILIES


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_no_absorbed_tile_has_the_single_stage_that_once_gave_other_sums(family):
    for tiles in (family.tiles, family.float32_tiles):
        assert min(tile.stages for _, tile in (*tiles.absorbed, *tiles.absorbed_fp8)) >= 2


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_dependent_launch_waits_to_be_asked_for(family):
    assert not family.pdl
