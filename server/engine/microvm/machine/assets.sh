#!/bin/sh
# Makes what a guest needs, in the current folder. The server reports the last line printed by a failure.
#   guest            kernel and modules/, from Debian's cloud kernel
#   root TREE FILE   an ext4 file system that holds the tree
#   blank FILE KIB   an empty one of that size
set -eu

need() {
    command -v "$1" >/dev/null || {
        echo "$1 is missing; install it with: sudo apt-get install $2"
        exit 1
    }
}

number_at() {
    od -An -tu"$2" -j "$1" -N "$2" "$3" | tr -d ' '
}

# The boot protocol's header says where the compressed ELF file lies. Its last four bytes are a length.
unpack_kernel() {
    start=$((($(number_at 497 1 "$1") + 1) * 512 + $(number_at 584 4 "$1")))
    tail -c +$((start + 1)) "$1" | head -c $(($(number_at 588 4 "$1") - 4)) >packed
    case $(number_at 0 1 packed) in
    2) need lz4 lz4 && lz4 -dcq packed ;;
    40) need zstd zstd && zstd -dcq packed ;;
    *) need xz xz-utils && xz -dc <packed ;;
    esac >kernel || {
        tail -n 1 kernel
        exit 1
    }
}

# The packages that $1 depends on, and whose names match $2.
dependencies() {
    apt-cache depends "$1" 2>/dev/null | awk -v pattern="$2" '$1 == "Depends:" && $2 ~ pattern { print $2 }'
}

make_guest() {
    need apt-get apt
    package=$(dependencies linux-image-cloud-amd64 ^linux-image- | head -n 1)
    [ -n "$package" ] || {
        echo "apt does not know linux-image-cloud-amd64; run apt-get update, or copy the microvm folder of a Debian host's cache"
        exit 1
    }
    echo "downloading $package"
    # After Debian 13, the kernel and its modules are packages of their own, and the kernel lies outside /boot.
    # shellcheck disable=SC2046 # one argument for each package
    apt-get -qq -o APT::Sandbox::User=root download "$package" $(dependencies "$package" '^linux-(binary|modules)-')
    echo "unpacking the kernel"
    for archive in ./*.deb; do
        dpkg-deb -x "$archive" package
    done
    unpack_kernel "$(find package -type f -name 'vmlinuz*')"

    # In the order of loading. One that is absent is built in.
    mkdir modules
    order=10
    for module in virtio_ring virtio virtio_mmio virtio_blk virtio_console failover net_failover virtio_net overlay \
        vsock vmw_vsock_virtio_transport_common vmw_vsock_virtio_transport; do
        order=$((order + 1))
        file=$(find package -name "$module.ko" -o -name "$module.ko.xz")
        [ -z "$file" ] || xz -dcf "$file" >"modules/$order-$module.ko"
    done
    rm -r package packed ./*.deb
    chmod -R a+rX .
}

make_root() {
    files=$(find "$1" | wc -l)
    kib=$(du -sk --apparent-size "$1" | cut -f1)
    mke2fs -qF -t ext4 -b 4096 -m 0 -O ^has_journal,^resize_inode -N $((files + 1000)) -d "$1" "$2" \
        $((kib + kib / 10 + files * 5 + 65536))k >/dev/null
}

# The size is the limit on a guest's files, so a small disk gets a small journal.
make_blank() {
    rm -f "$1"
    mke2fs -q -t ext4 -b 4096 -m 0 -J size=$(($2 < 262144 ? 4 : 8)) -O sparse_super2,^resize_inode \
        -E lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0 "$1" "$2k" >/dev/null
}

need mke2fs e2fsprogs
case $1 in
guest) make_guest ;;
root) make_root "$2" "$3" ;;
blank) make_blank "$2" "$3" ;;
esac
