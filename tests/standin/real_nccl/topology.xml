<!-- The stand-in's eight devices, which NCCL would otherwise look for in /sys. -->
<system version="1">
  <cpu numaid="0" affinity="ffff" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
    <pci busid="0000:10:00.0" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x0" link_speed="32.0 GT/s PCIe" link_width="16"/>
    <pci busid="0000:11:00.0" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x0" link_speed="32.0 GT/s PCIe" link_width="16"/>
    <pci busid="0000:12:00.0" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x0" link_speed="32.0 GT/s PCIe" link_width="16"/>
    <pci busid="0000:13:00.0" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x0" link_speed="32.0 GT/s PCIe" link_width="16"/>
    <pci busid="0000:14:00.0" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x0" link_speed="32.0 GT/s PCIe" link_width="16"/>
    <pci busid="0000:15:00.0" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x0" link_speed="32.0 GT/s PCIe" link_width="16"/>
    <pci busid="0000:16:00.0" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x0" link_speed="32.0 GT/s PCIe" link_width="16"/>
    <pci busid="0000:17:00.0" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x0" link_speed="32.0 GT/s PCIe" link_width="16"/>
  </cpu>
</system>
