// Function secret sharing for a secret point alpha (Boyle, Gilboa and Ilai, CCS 2016).
// The CPU and the GPU run this same code: a CPU thread takes Tile keys at a time, a GPU thread one.
//
// A node is a 126-bit seed, with its control bit in bit 0. The two parties' nodes are equal
// everywhere but on the path to alpha, where their control bits differ. A key holds two words of
// correction a level, then the leaf's. With a payload, a leaf is one point and yields additive
// shares of that many words. With none, a leaf is 128 points and yields one bit of each.
#pragma once

#include "aes.h"

namespace tllm {

constexpr int kMostPayload = 4;
constexpr int kLeafBits = 7;
constexpr int kPiece = 32;  // of a window, expanded at once

struct Tree {
  int bits, payload;

  TLLM_ANYWHERE int depth() const {
    return payload ? bits : bits > kLeafBits ? bits - kLeafBits : 0;
  }
  TLLM_ANYWHERE int key_words() const { return 2 * depth() + (payload ? payload : 2); }
  TLLM_ANYWHERE int side(Word point, int level) const { return point >> (bits - 1 - level) & 1; }
  TLLM_ANYWHERE int place(Word point) const { return point & ((1 << (bits - depth())) - 1); }
  // One word fits in the seed itself.
  TLLM_ANYWHERE int leaf_blocks() const { return payload == 1 ? 0 : payload > 2 ? 2 : 1; }
};

// Tweaks 0 and 1 give a node's children, and 2 and 3 a leaf's value.
TLLM_ANYWHERE inline Block tweaked(Block node, int tweak) {
  return {(node.low & ~Word(3)) | Word(tweak), node.high};
}

TLLM_ANYWHERE inline Word control(Block node) { return -(node.low & 1); }

TLLM_ANYWHERE inline Block root(const Word* seed, int party) {
  return tweaked({seed[0], seed[1]}, party);
}

// Bits 0 and 1 of a correction are for the left and the right control bit.
TLLM_ANYWHERE inline Block child(Block hashed, Block parent, const Word* correction, int side) {
  const Word low = (correction[0] & ~Word(3)) | (correction[0] >> side & 1);
  return {(hashed.low ^ (low & control(parent))) & ~Word(2),
          hashed.high ^ (correction[1] & control(parent))};
}

template <class Hash>
TLLM_ANYWHERE void hash_leaves(Hash hash, int blocks, const Block* leaves, int count, Block* out) {
  for (int i = 0; i < count; ++i)
    for (int b = 0; b < blocks; ++b) out[i * blocks + b] = tweaked(leaves[i], 2 + b);
  hash(out, count * blocks);
}

TLLM_ANYWHERE inline Word leaf_word(int blocks, Block leaf, const Block* hashed, int word) {
  return !blocks ? leaf.high : word & 1 ? hashed[word / 2].high : hashed[word / 2].low;
}

// The correction words for each alpha. Both parties get the same ones, and their own root.
struct Generate {
  Tree tree;
  const Word *alpha, *roots[2], *payload;
  Word* keys;

  template <int Tile, class Hash>
  TLLM_ANYWHERE void run(Hash hash, std::int64_t first, int count) const {
    const int depth = tree.depth(), width = tree.key_words(), blocks = tree.leaf_blocks();
    Block nodes[2 * Tile], hashed[4 * Tile];  // [key][party], [key][party][side]
    for (int i = 0; i < 2 * count; ++i) nodes[i] = root(roots[i & 1] + 2 * (first + i / 2), i & 1);
    for (int level = 0; level < depth; ++level) {
      for (int i = 0; i < 4 * count; ++i) hashed[i] = tweaked(nodes[i / 2], i & 1);
      hash(hashed, 4 * count);
      for (int i = 0; i < count; ++i) {
        const Block* own = hashed + 4 * i;
        const int keep = tree.side(alpha[first + i], level);
        const Block lost = own[1 - keep] ^ own[3 - keep];
        const Word left = ((own[0].low ^ own[2].low) & 1) ^ (1 - keep);
        const Word right = ((own[1].low ^ own[3].low) & 1) ^ keep;
        const Word correction[2] = {(lost.low & ~Word(3)) | left | right << 1, lost.high};
        for (int w = 0; w < 2; ++w) keys[(first + i) * width + 2 * level + w] = correction[w];
        for (int party = 0; party < 2; ++party)
          nodes[2 * i + party] = child(own[2 * party + keep], nodes[2 * i + party], correction, keep);
      }
    }
    hash_leaves(hash, blocks, nodes, 2 * count, hashed);
    for (int i = 0; i < count; ++i) {
      Word* correction = keys + (first + i) * width + 2 * depth;
      const Block *zero = hashed + 2 * i * blocks, *one = zero + blocks;
      for (int w = 0; w < tree.payload; ++w) {
        const Word gap = payload[(first + i) * tree.payload + w] -
                         leaf_word(blocks, nodes[2 * i], zero, w) +
                         leaf_word(blocks, nodes[2 * i + 1], one, w);
        correction[w] = control(nodes[2 * i + 1]) ? -gap : gap;
      }
      if (tree.payload) continue;
      const int place = tree.place(alpha[first + i]);  // ones from here upwards
      correction[0] = zero->low ^ one->low ^ (place < 64 ? ~Word(0) << place : 0);
      correction[1] = zero->high ^ one->high ^ (~Word(0) << (place < 64 ? 0 : place - 64));
    }
  }
};

// XOR shares of [alpha <= point], for `each` points a key. Alpha is below the point if its path
// leaves the point's at a right turn, and the control bits show where it leaves.
struct Compare {
  Tree tree;
  int party, each;
  const Word *keys, *roots, *points;
  Word* out;

  template <int Tile, class Hash>
  TLLM_ANYWHERE void run(Hash hash, std::int64_t first, int count) const {
    const int depth = tree.depth();
    Block nodes[Tile], hashed[Tile];
    const Word* key[Tile];
    Word below[Tile];
    for (int i = 0; i < count; ++i) {
      key[i] = keys + (first + i) / each * tree.key_words();
      nodes[i] = root(roots + (first + i) / each * 2, party);
      below[i] = 0;
    }
    for (int level = 0; level < depth; ++level) {
      for (int i = 0; i < count; ++i)
        hashed[i] = tweaked(nodes[i], tree.side(points[first + i], level));
      hash(hashed, count);
      for (int i = 0; i < count; ++i) {
        const int side = tree.side(points[first + i], level);
        const Block next = child(hashed[i], nodes[i], key[i] + 2 * level, side);
        below[i] ^= side & (nodes[i].low ^ next.low);
        nodes[i] = next;
      }
    }
    if (!tree.payload) hash_leaves(hash, 1, nodes, count, hashed);
    for (int i = 0; i < count; ++i) {
      Word inside = nodes[i].low;
      if (!tree.payload) {
        const int place = tree.place(points[first + i]), w = place / 64;
        inside = leaf_word(1, nodes[i], hashed + i, w) ^ (key[i][2 * depth + w] & control(nodes[i]));
        inside >>= place % 64;
      }
      out[first + i] = (below[i] ^ inside) & 1;
    }
  }
};

// Additive shares of payload . table[row][alpha - start], or of 0 if alpha is outside the window.
// One item is a piece of one key's window, and the caller adds the pieces up.
struct LookUp {
  Tree tree;
  int party, window;
  const Word *keys, *roots, *starts, *rows, *table;
  Word* out;

  TLLM_ANYWHERE int pieces() const { return (window + kPiece - 1) / kPiece; }

  template <int Tile, class Hash>
  TLLM_ANYWHERE void run(Hash hash, std::int64_t first, int count) const {
    const int parts = pieces(), span = (window + parts - 1) / parts, depth = tree.depth();
    Block buffers[2][kPiece * Tile], *parents = buffers[0], *nodes = buffers[1];
    const Word* key[Tile];
    Word start[Tile];
    // Past the end of the domain, the window goes on in a second copy of the tree.
    int stride = 2;
    for (int i = 0; i < count; ++i) {
      const std::int64_t item = (first + i) / parts;
      key[i] = keys + item * tree.key_words();
      start[i] = starts[item] + (first + i) % parts * span;
      nodes[2 * i] = nodes[2 * i + 1] = root(roots + 2 * item, party);
    }
    for (int level = 0; level < depth; ++level) {
      const int below = depth - 1 - level, wide = int((span - 2 + (Word(1) << below)) >> below) + 1;
      Block* spare = parents;
      parents = nodes, nodes = spare;
      for (int i = 0; i < count; ++i) {
        const int odd = start[i] >> below & 1;
        for (int n = odd; n < odd + wide; ++n)
          nodes[i * wide + n - odd] = tweaked(parents[i * stride + n / 2], n & 1);
      }
      hash(nodes, count * wide);
      for (int i = 0; i < count; ++i) {
        const int odd = start[i] >> below & 1;
        const Word correction[2] = {key[i][2 * level], key[i][2 * level + 1]};
        for (int n = odd; n < odd + wide; ++n) {
          Block& node = nodes[i * wide + n - odd];
          node = child(node, parents[i * stride + n / 2], correction, n & 1);
        }
      }
      stride = wide;
    }
    for (int i = 0; i < count; ++i) {
      const int offset = (first + i) % parts * span;
      const int used = span < window - offset ? span : window - offset;
      const Word* entry = table + (rows[(first + i) / parts] * window + offset) * tree.payload;
      const Word* correction = key[i] + 2 * depth;
      const Block* leaves = nodes + i * stride;
      const Word sum = tree.payload == 1   ? dot<1>(hash, leaves, used, correction, entry)
                       : tree.payload == 2 ? dot<2>(hash, leaves, used, correction, entry)
                       : tree.payload == 3 ? dot<3>(hash, leaves, used, correction, entry)
                                           : dot<4>(hash, leaves, used, correction, entry);
      out[first + i] = party ? -sum : sum;
    }
  }

  template <int Payload, class Hash>
  TLLM_ANYWHERE static Word dot(Hash hash, const Block* leaves, int count, const Word* correction,
                                const Word* entry) {
    constexpr int blocks = Payload == 1 ? 0 : (Payload + 1) / 2;
    Block hashed[2 * kPiece];
    hash_leaves(hash, blocks, leaves, count, hashed);
    Word sum = 0;
    for (int n = 0; n < count; ++n)
      for (int w = 0; w < Payload; ++w) {
        const Word share = leaf_word(blocks, leaves[n], hashed + n * blocks, w) +
                           (correction[w] & control(leaves[n]));
        sum += share * entry[n * Payload + w];
      }
    return sum;
  }
};

}  // namespace tllm
