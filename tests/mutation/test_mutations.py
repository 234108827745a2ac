from pathlib import Path

import systola_hw
from mutation.mutations import MUTATIONS


def test_each_mutation_has_exactly_one_place_in_the_rtl():
    root = Path(systola_hw.__file__).parent
    places = {name: (root / file).read_text().count(text) for name, (file, text, _) in MUTATIONS.items()}
    assert places == dict.fromkeys(MUTATIONS, 1)
