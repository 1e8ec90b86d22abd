/* The memory of QEMU's mps2-an385 board. */
MEMORY {
    flash (rx) : ORIGIN = 0x00000000, LENGTH = 4M
    ram (rw) : ORIGIN = 0x20000000, LENGTH = 4M
}

ENTRY(reset)

SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > flash
    /* The policy has no variables, but a math function may bring errno with it. */
    .data : ALIGN(4) { data_start = .; *(.data*) *(.bss*) . = ALIGN(4); data_end = .; } > ram AT > flash
    data_values = LOADADDR(.data);
    ram_end = ORIGIN(ram) + LENGTH(ram);
}
