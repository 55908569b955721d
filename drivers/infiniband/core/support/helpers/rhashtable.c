// SPDX-License-Identifier: GPL-2.0

#include <linux/hash.h>
#include <linux/jhash.h>
#include <linux/rhashtable.h>

u32 rust_helper_jhash_3words(u32 a, u32 b, u32 c, u32 seed)
{
	return jhash_3words(a, b, c, seed);
}

u32 rust_helper_jhash2(const u32 *words, u32 count, u32 seed)
{
	return jhash2(words, count, seed);
}

int rust_helper_rhashtable_init(struct rhashtable *ht,
				const struct rhashtable_params *params)
{
	return rhashtable_init(ht, params);
}

void *rust_helper_rhashtable_lookup(struct rhashtable *ht, const void *key)
{
	return rhashtable_lookup(ht, key, ht->p);
}

static int compare_word(struct rhashtable_compare_arg *wanted, const void *object)
{
	return *(const u32 *)wanted->key != *(const u32 *)(object + wanted->ht->p.key_offset);
}

/* A table takes the low bits, and the best ones of a product are the high bits. */
u32 rust_helper_hash_word(const void *key, u32 len, u32 seed)
{
	return swab32(__hash_32(*(const u32 *)key ^ seed));
}

/* With constant parameters, the compiler inlines the hash and the comparison. */
void *rust_helper_rhashtable_lookup_word(struct rhashtable *ht, const u32 *key)
{
	const struct rhashtable_params word = {
		.key_len = sizeof(*key),
		.hashfn = rust_helper_hash_word,
		.obj_cmpfn = compare_word,
	};

	return rhashtable_lookup(ht, key, word);
}

int rust_helper_rhashtable_lookup_insert_fast(struct rhashtable *ht,
					      struct rhash_head *obj)
{
	return rhashtable_lookup_insert_fast(ht, obj, ht->p);
}

int rust_helper_rhashtable_replace_fast(struct rhashtable *ht,
					struct rhash_head *old,
					struct rhash_head *new)
{
	return rhashtable_replace_fast(ht, old, new, ht->p);
}

int rust_helper_rhashtable_remove_fast(struct rhashtable *ht,
				       struct rhash_head *obj)
{
	return rhashtable_remove_fast(ht, obj, ht->p);
}
