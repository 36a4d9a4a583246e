"""Give a new directory the permissions of an existing one. Models and recommendations contain users' histories."""

import stat

from sparkcf.io.filesystem import FileSystemPath

# The distance in a mode from the bits for other users to the bits for the group.
_GROUP_SHIFT = 3


def copy_permissions(source: FileSystemPath, target: FileSystemPath) -> None:
    """Give the directory `target` the mode and ACL of `source` and, where permitted, its group and owner."""
    mode = source.get_mode()
    has_same_group = target.copy_ownership(source)
    if not has_same_group:
        # The group bits now apply to another group, whose members had only the access of other users.
        allowed_group_bits = (mode & stat.S_IRWXO) << _GROUP_SHIFT
        mode &= ~stat.S_IRWXG | allowed_group_bits
    target.set_mode(mode)


def make_restricted_directory(directory: FileSystemPath) -> None:
    """Create `directory`, unless it exists, with its parent's group and no access that its parent denies."""
    if directory.is_dir():
        return
    directory.make_dirs()
    default_mode = directory.get_mode()
    has_same_group = directory.copy_ownership(directory.parent)
    # With another group, the parent's mode would deny access to the parent's readers. The default mode is then safe,
    # because the parent still denies access to everyone else.
    if has_same_group:
        directory.set_mode(default_mode & (directory.parent.get_mode() | stat.S_IRWXU))


def make_writable(directory: FileSystemPath) -> None:
    """Let the owner of `directory` create and delete its entries."""
    directory.set_mode(directory.get_mode() | stat.S_IRWXU)
