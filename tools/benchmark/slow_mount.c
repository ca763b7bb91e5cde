/* A read-only FUSE mount of a folder, with the delays of a network or of a hard disk.

   Usage: slow_mount network|disk FOLDER MOUNT_POINT. It runs until SIGTERM, and then prints the
   number of bytes that it has served. The kernel caches the files as for any other mount.

   On the network, the start of each file takes 20 ms, however many are asked for at once.
   The disk serves one request at a time. Its files lie in the order of their inodes. It reads
   150 MB/s, and moving the head takes 8 ms unless reading on is quicker. Metadata is free on both. */
#define FUSE_USE_VERSION 312
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <fuse.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { ROUND_TRIP_NS = 20000000, SEEK_NS = 8000000, BYTES_PER_US = 150 };

struct extent {
    ino_t inode;
    int64_t offset; /* on the disk; at first it holds the file's size */
};

static struct {
    int folder, has_head;
    struct extent *extents;
    size_t count;
    pthread_mutex_t lock; /* for the rest */
    int64_t head, idle_at, served;
} device = {.lock = PTHREAD_MUTEX_INITIALIZER};

static int compare_inodes(const void *left, const void *right) {
    const struct extent *a = left, *b = right;
    return a->inode < b->inode ? -1 : a->inode != b->inode;
}

static int lay_out(char *folder) {
    FTS *tree = fts_open((char *[]){folder, NULL}, FTS_LOGICAL, NULL);
    for (FTSENT *entry; tree && (entry = fts_read(tree));) {
        if (entry->fts_info != FTS_F) continue;
        if (!(device.extents = reallocarray(device.extents, device.count + 1, sizeof(struct extent)))) return -1;
        device.extents[device.count++] = (struct extent){entry->fts_statp->st_ino, entry->fts_statp->st_size};
    }
    qsort(device.extents, device.count, sizeof(struct extent), compare_inodes);
    for (int64_t n = 0, end = 0; n < (int64_t)device.count; n++) {
        int64_t size = device.extents[n].offset;
        device.extents[n].offset = end;
        end += size;
    }
    return tree ? fts_close(tree) : -1;
}

static int64_t transfer_ns(int64_t bytes) { return bytes * 1000 / BYTES_PER_US; }

/* Returns when the disk will have served a request. What the head has just passed is in its buffer. */
static int64_t queue_request(int64_t now, int64_t start, int64_t length) {
    int64_t travel = transfer_ns(start - device.head);
    if (device.idle_at < now) device.idle_at = now;
    if (travel >= 0 || travel <= -SEEK_NS) {
        device.idle_at += (llabs(travel) < SEEK_NS ? travel : SEEK_NS) + transfer_ns(length);
        device.head = start + length;
    }
    return device.idle_at;
}

static int read_file(const char *path, char *buffer, size_t size, off_t offset, struct fuse_file_info *file) {
    struct stat status;
    struct timespec clock;
    ssize_t length = pread(file->fh, buffer, size, offset);
    if (length < 0 || fstat(file->fh, &status)) return -errno;
    struct extent key = {status.st_ino}, *extent = bsearch(&key, device.extents, device.count, sizeof key, compare_inodes);
    clock_gettime(CLOCK_MONOTONIC, &clock);
    int64_t until = clock.tv_sec * INT64_C(1000000000) + clock.tv_nsec;
    pthread_mutex_lock(&device.lock);
    device.served += length;
    if (device.has_head && extent) until = queue_request(until, extent->offset + offset, length);
    else if (!offset) until += ROUND_TRIP_NS;
    pthread_mutex_unlock(&device.lock);
    clock = (struct timespec){until / 1000000000, until % 1000000000};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &clock, NULL) == EINTR) continue;
    return length;
}

static const char *inside(const char *path) { return path[1] ? path + 1 : "."; }

static int get_status(const char *path, struct stat *status, struct fuse_file_info *file) {
    return fstatat(device.folder, inside(path), status, 0) ? -errno : 0;
}

static int list(const char *path, void *listing, fuse_fill_dir_t add, off_t offset, struct fuse_file_info *file,
                enum fuse_readdir_flags flags) {
    struct dirent **entries;
    int count = scandirat(device.folder, inside(path), &entries, NULL, NULL);
    if (count < 0) return -errno;
    for (int n = 0; n < count; free(entries[n++])) {
        struct stat status = {.st_ino = entries[n]->d_ino, .st_mode = DTTOIF(entries[n]->d_type)};
        add(listing, entries[n]->d_name, &status, 0, 0);
    }
    free(entries);
    return 0;
}

static int open_file(const char *path, struct fuse_file_info *file) {
    int fd = openat(device.folder, inside(path), O_RDONLY);
    if (fd < 0) return -errno;
    file->fh = fd;
    file->keep_cache = 1;
    return 0;
}

static int close_file(const char *path, struct fuse_file_info *file) { return close(file->fh); }

static void *configure(struct fuse_conn_info *kernel, struct fuse_config *config) {
    config->use_ino = 1;
    config->attr_timeout = config->entry_timeout = 86400;
    kernel->want &= ~FUSE_CAP_AUTO_INVAL_DATA;
    kernel->congestion_threshold = kernel->max_background = 512; /* the default would limit the network to 12 */
    return NULL;
}

int main(int count, char **words) {
    static const struct fuse_operations operations = {
        .init = configure, .getattr = get_status, .readdir = list,
        .open = open_file, .read = read_file,     .release = close_file,
    };
    if (count != 4 || (device.folder = open(words[2], O_DIRECTORY)) < 0 || lay_out(words[2])) {
        fprintf(stderr, "Usage: %s network|disk FOLDER MOUNT_POINT\n", words[0]);
        return 2;
    }
    device.has_head = strcmp(words[1], "disk") == 0;
    char *arguments[] = {words[0], "-f", "-o", "ro,max_threads=512,max_idle_threads=512", words[3], NULL};
    fuse_main(5, arguments, &operations, NULL);
    printf("%lld\n", (long long)device.served);
    return 0;
}
