"""The modelling syntax: datasets, variables, domains and expressions."""
