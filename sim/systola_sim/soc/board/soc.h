/* What the demo SoC offers beyond board.h. The build defines its addresses, as SOC_x. */
#ifndef SOC_H
#define SOC_H

#include "systola.h"

/* From now on, `irq` calls systola_handle_interrupt for this device. */
void soc_route_interrupt(systola_device *device);

#endif
