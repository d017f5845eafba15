"""The public verbs and types, which `fanfold` exports."""
