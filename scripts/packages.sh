# Ways to install a program, for the other scripts to source.

# tools_folder NAME
# Prints where to install programs. Those of conda-forge do not work under a path with spaces.
tools_folder() {
    parent=${XDG_CACHE_HOME:-$HOME/.cache}/systola
    case $parent in *[[:space:]]*)
        parent=/var/tmp/systola-$(id -u)
        mkdir -p -m 700 "$parent" && [ -O "$parent" ] && [ ! -L "$parent" ] || {
            echo "$parent is not yours; set XDG_CACHE_HOME to a folder without spaces." >&2
            return 1
        }
    esac
    echo "$parent/$1"
}

# install_from_conda TITLE PREFIX PACKAGE...
install_from_conda() {
    title=$1 target=$2
    shift 2
    for client in micromamba mamba conda; do
        command -v "$client" >/dev/null || continue
        echo "Installing $title from conda-forge into $target"
        "$client" create --yes --quiet --prefix "$target" --override-channels --channel conda-forge "$@" && return
    done
    return 1
}

# install_from_system TITLE "DEBIAN PACKAGES" "HOMEBREW PACKAGES"
install_from_system() {
    if command -v apt-get >/dev/null; then
        as_root=
        [ "$(id -u)" = 0 ] || as_root="sudo -n"
        $as_root apt-get --version >/dev/null 2>&1 || return
        echo "Installing $1 with apt-get"
        $as_root apt-get update -qq
        $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes $2
    elif command -v brew >/dev/null; then
        echo "Installing $1 with Homebrew"
        brew install $3
    fi
}
