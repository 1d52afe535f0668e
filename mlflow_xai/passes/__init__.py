"""The costly work that metrics share."""
