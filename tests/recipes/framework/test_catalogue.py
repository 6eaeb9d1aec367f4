"""The list of recipes."""

from phasetrace.recipes.framework.catalogue import CATALOGUE, load_recipe


def test_the_recipes_are_listed_with_their_cost(cli):
    listed = cli("reproduce", "--json").json()
    assert len(listed) == 13 and all(1 <= listing["laptop_minutes"] <= 45 for listing in listed)
    assert all(
        listing.recipe in cli("reproduce").out and load_recipe(listing.recipe).settings.keys() == {"laptop", "paper"}
        for listing in CATALOGUE
    )
