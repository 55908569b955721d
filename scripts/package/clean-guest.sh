# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# A guest with a writable disk of its own, which sees neither checkout nor cache.

# shellcheck source=scripts/qemu.sh
. "$TOP/scripts/qemu.sh"

# Sets DISK to a copy of the root tree. Files in /usr are hard links, which is
# safe because dpkg replaces files and never writes into them.
make_disk() {
	make_run_folder
	DISK=$RUN/disk
	mkdir "$DISK"
	cp -al "$ROOT/usr" "$DISK"
	rsync -a --exclude=/usr "$ROOT/" "$DISK"
	cp "$TOP/scripts/package/guest-steps" "$DISK/root"
}

# boot_disk IMAGE STEP: boots the kernel IMAGE, and runs one of guest-steps.
boot_disk() {
	local log=$RUN/kernel.log

	choose_accelerator "$1"
	in_root -- timeout 600 "${QEMU[@]}" -m 2048 -serial "file:$(sandboxed "$log")" \
		-virtfs "local,id=root,path=$(sandboxed "$DISK"),mount_tag=/dev/root,security_model=none,multidevs=remap" \
		-kernel "$(sandboxed "$1")" -append "$KERNEL_ARGUMENTS root=/dev/root rootfstype=9p rw \
			rootflags=trans=virtio,msize=512000,cache=loose init=/root/guest-steps -- $2" || true
	cat "$log"
	check_kernel_log "$log"
	grep -q "^$2: passed" "$log"
}
