/* Layers and images in a bundle. A tree is written as its sandbox sees it, so that it suits any range of IDs,
 * and a root server as well as a rootless one. Each folder comes just before what it holds. */
#pragma once

#include "engine/bundle/bundle.h"
#include "engine/process/layers/view.h"
#include "engine/process/shared/attributes.h"

/* As deep as a merge of layers goes. */
#define MAX_TREE_DEPTH (4 * MAX_FOLDER_DEPTH)

/* What tar has no words for travels in extended attributes, under names that no file system has. */
#define OPAQUE_ATTRIBUTE "coppice.opaque"
#define REDIRECT_ATTRIBUTE "coppice.redirect"
#define SOCKET_ATTRIBUTE "coppice.socket" /* on a FIFO that stands for one */

/* pack.c and unpack.c. An image's /dev differs between the two modes, so it is made afresh. */
part_packer layer_pack, image_pack;
part_unpacker layer_unpack, image_unpack;

/* attributes.c: between a file on this host and its entry. */
int entry_describe(struct archive_entry *entry, const struct attributes *attributes,
                   const struct marks *marks, struct error *err);
/* Refuses whatever a sandbox could not have made. The caller frees the outputs whatever the outcome. */
int entry_interpret(struct archive_entry *entry, struct attributes *attributes, struct marks *marks,
                    struct error *err);
