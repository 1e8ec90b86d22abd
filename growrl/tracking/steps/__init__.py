"""The steps of a plan, one file each. They import no torch until they are applied."""
