"""Recipes to read and copy. docs/recipes.md lists them."""
