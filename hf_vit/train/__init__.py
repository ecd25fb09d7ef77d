"""Recipes, head fitting and fine-tuning under the Trainer."""
