# The published recipe, which is what the defaults of AugmentSettings spell out.
{}
