# What a container is held to on a host with AppArmor, unless its spec says otherwise.
profile sandbox-driver-default flags=(attach_disconnected,mediate_deleted) {
  # Capabilities and seccomp are the first line. This holds where one of them has been widened.
  capability,
  file,
  network,
  umount,

  # Any process that can see it may signal it. It signals and traces only its own kind.
  signal receive,
  signal send peer=sandbox-driver-default,
  ptrace peer=sandbox-driver-default,

  deny mount,
  # A 32-bit program can make this socket through a call whose arguments seccomp cannot see.
  deny network alg,

  # What belongs to the host's kernel, and not to a namespace.
  deny /proc/{kcore,sysrq-trigger} rwlkx,
  deny /proc/{acpi,bus,driver,fs,irq,scsi}/** w,
  deny /proc/sys/{abi,debug,dev,fs,vm}/** w,
  deny /proc/sys/kernel/{core_pattern,hotplug,modprobe,panic*,poweroff_cmd,sysrq} w,
  deny /sys/{block,bus,class,dev,devices,kernel,module,power}/** wlkx,
  deny /sys/{firmware,kernel/security,devices/virtual/powercap}/** rwlkx,
}
