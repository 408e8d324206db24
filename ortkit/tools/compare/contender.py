"""The name under which the command line imports SideSpec."""

from ortkit.tools.compare.sides import SideSpec

Contender = SideSpec
