/* The build puts the MEMORY command, with the region `ram`, before this. */
ENTRY(_start)

SECTIONS {
    .text : { KEEP(*(.start)) *(.text .text.*) } > ram
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) } > ram
    .data : { *(.data .data.* .sdata .sdata.*) } > ram
    .bss (NOLOAD) : ALIGN(4) {
        bss_start = .;
        *(.sbss .sbss.* .bss .bss.* COMMON)
        . = ALIGN(16);
        bss_end = .;
        . += 64K;
        stack_top = .;
    } > ram
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
