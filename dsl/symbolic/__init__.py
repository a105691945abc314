"""What definitions are written in: open sizes, tensor expressions, and formulas and their derivatives."""
